"""ComfyUI nodes that are clients of a warmtalk server. They need only what ComfyUI itself installs."""

from .nodes import Dub, TalkingVideo

NODE_CLASS_MAPPINGS = {"WarmtalkTalkingVideo": TalkingVideo, "WarmtalkDub": Dub}
NODE_DISPLAY_NAME_MAPPINGS = {"WarmtalkTalkingVideo": "Talking Video (warmtalk)", "WarmtalkDub": "Dub Video (warmtalk)"}
