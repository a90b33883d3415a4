"""The published files that we read, each at a pinned commit. Standard library only.

The sizes and hashes come from public listings, not from files that we hashed. So where the hub reports another
hash for the same commit, the hub's is used.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from warmtalk.config import models
from warmtalk.weights import layout

if TYPE_CHECKING:
    from warmtalk.config.profile import Profile


@dataclass(frozen=True)
class Repository:
    name: str
    commit: str
    folder: str  # where its files go in a weights folder


@dataclass(frozen=True)
class PublishedFile:
    repository: Repository
    path: str  # in a weights folder
    size: int | None = None
    sha256: str | None = None

    @property
    def path_in_repository(self) -> str:
        return self.path.removeprefix(f"{self.repository.folder}/")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def origin(self) -> str:
        return f"{self.repository.name}@{self.repository.commit}/{self.path_in_repository}"


WAN = Repository("Wan-AI/Wan2.1-I2V-14B-480P", "6b73f84e66371cdfe870c72acd6826e1d61cf279", layout.WAN)
INFINITETALK = Repository("MeiGen-AI/InfiniteTalk", "d59847ebdacf19245bfca3fb23311c0cada8378a", "InfiniteTalk")
FLASHTALK = Repository(
    "Soul-AILab/SoulX-FlashTalk-14B", "f3fda6499a6022862cadd39fc41ae63b64706e1b", "SoulX-FlashTalk-14B"
)
LORAS = Repository("Kijai/WanVideo_comfy", "8260d429d19fd7a72304cad059160b95d843913f", "loras")
WAV2VEC2 = Repository(
    "TencentGameMate/chinese-wav2vec2-base", "3991242c806928916fff4a8c0e4f76acf661b743", "chinese-wav2vec2-base"
)
# refs/pr/1, the only revision that has safetensors.
WAV2VEC2_PR = Repository(WAV2VEC2.name, "5f7a6cfdfc5440ec78748f79a9dd66f077c2b463", WAV2VEC2.folder)

LAYOUT: models.LayoutName = "published"  # of their tensors
DIT_SHARDS, FLASHTALK_SHARDS = models.INFINITETALK.shards, models.FLASHTALK.shards

# fmt: off
FILES = (
    PublishedFile(WAN, layout.DIT_CONFIG, 250),
    PublishedFile(WAN, layout.DIT),
    PublishedFile(WAN, DIT_SHARDS[0], 9847223624, "09c0170242cfe9598208724585196ca18f294928fe25971149e1d7b37b3b51d6"),
    PublishedFile(WAN, DIT_SHARDS[1], 9797021016, "9e9dd8069241f0cbfe8f269e784e915ddaa7f177272b9850ae88c494d418c181"),
    PublishedFile(WAN, DIT_SHARDS[2], 9797041744, "22af36eb620c381d57a2dd5d5e3a001bf90ba0ca32f2d5013d6ca45225b11d5f"),
    PublishedFile(WAN, DIT_SHARDS[3], 9692142864, "5c2be0421b8df4a8e7dd31cdbb6489567438ae14b812b57518e43c6f4e49a755"),
    PublishedFile(WAN, DIT_SHARDS[4], 9692142864, "0ba7f3ab69f414f23e5566e607b9385a8f67907302cbaaf86507b3a826a20dda"),
    PublishedFile(WAN, DIT_SHARDS[5], 9692142864, "d7287e9233cbf67a75fce8ef8be24232ec93d6336f148972465db00008d69e28"),
    PublishedFile(WAN, DIT_SHARDS[6], 7061933536, "d1bc30f07b162c34b90e4ee4a349f81b6e1a3a342187ea9ea153c9e4dbb07676"),
    PublishedFile(WAN, layout.TEXT_ENCODER, 11361920418,
                  "7cace0da2b446bbbbc57d031ab6cf163a3d59b366da94e5afe36745b746fd81d"),
    PublishedFile(WAN, layout.TOKENIZER, 16837417),
    PublishedFile(WAN, layout.IMAGE_ENCODER, 4772359047,
                  "628c9998b613391f193eb67ff68da9667d75f492911e4eb3decf23460a158c38"),
    PublishedFile(WAN, layout.VAE, 507609880, "38071ab59bd94681c686fa51d75a1968f64e470262043be31f7a094e442fd981"),
    PublishedFile(INFINITETALK, layout.SINGLE_ADAPTER, 9948708152,
                  "ff1d43f9df885f9c80f25df292050fe753440d890033270a90e1f99f75dd3721"),
    PublishedFile(INFINITETALK, layout.MULTI_ADAPTER, 9947889040,
                  "b6314d05ef916131f726ec61ac3292a5f2e08d1d66cabb339340d62cc775f31d"),
    PublishedFile(WAV2VEC2, layout.AUDIO_CONFIG, 1951,
                  "dc2cd2f989104b9510ce9e43a343a6f1fe55aa60baa1fcfca0c5908e6590b8b6"),
    PublishedFile(WAV2VEC2, layout.AUDIO_ENCODER, 380261837,
                  "be2da40c9e7ae26bfc904a3ed79ebb9e8f060bec6dba85d6a6ae86114bc38901"),
    PublishedFile(WAV2VEC2_PR, layout.AUDIO_ENCODER_SAFETENSORS, 380204696,
                  "b86f5be7b752fc655c27387a75712f733315a30f976e5875491599615399e773"),
    PublishedFile(LORAS, layout.LORA, 738005744, "85c4a61c30e0497aa44b91d93a893b624708461a56fe5485183b28fa07e2dfb3"),
    PublishedFile(FLASHTALK, models.FLASHTALK.dit),
    PublishedFile(FLASHTALK, FLASHTALK_SHARDS[0],
                  sha256="f8d9f60ed603a94e4ee04b15f56880a3002661e38e5d936efa12f9d08c2f613a"),
    PublishedFile(FLASHTALK, FLASHTALK_SHARDS[1],
                  sha256="998792ab7c0e5a79dd249bb14bae45b5c52e2c4dca9d9151e59dfcf7c9138f7e"),
    PublishedFile(FLASHTALK, FLASHTALK_SHARDS[2],
                  sha256="38161149af655d29976c6cdf324076afe4c34043f0dbf2e9f06ba094b6a193de"),
    PublishedFile(FLASHTALK, FLASHTALK_SHARDS[3],
                  sha256="55f40633da5a544582a81cca1c609c49843de2e7dad2d76b8a8cbc4c8a23d9fc"),
)
# fmt: on


def files_for(profile: "Profile") -> list[PublishedFile]:
    """The files that this profile reads."""
    pickled, safe = layout.AUDIO_ENCODER, layout.AUDIO_ENCODER_SAFETENSORS
    folder = profile.download_folder
    # The loader takes either form of wav2vec2, and prefers safetensors. Stand-ins come only pickled.
    reads_pickled = not (folder / safe).exists() and (profile.tiny or profile.stand_in or (folder / pickled).exists())
    unread = {path for model in models.MODELS.values() for path in model.files()}
    unread -= profile.model_spec.files(profile.two_speakers, lora=profile.lora_scale != 0)
    unread.add(safe if reads_pickled else pickled)
    return [file for file in FILES if file.path not in unread]


def tensors_of(file: PublishedFile) -> str:
    """The path under which the layout lists this file's tensors."""
    return next((model.dit for model in models.MODELS.values() if file.path in model.shards), file.path)
