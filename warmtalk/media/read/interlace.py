"""Interlaced frames, made progressive by FFmpeg's bwdif."""

from typing import cast

import av

# AVFieldOrder. FFmpeg's encoders write 4 for top field first and 5 for bottom field first, whatever their names say.
_FIELD_ORDERS = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}


def field_order(stream: av.VideoStream, first_frame: av.VideoFrame) -> str | None:
    """What the container says, for a codec whose frames do not say it themselves, such as Motion JPEG or HuffYUV."""
    return None if first_frame.interlaced_frame else _FIELD_ORDERS.get(stream.codec_context.field_order)


def deinterlace(frame: av.VideoFrame, following: av.VideoFrame | None, order: str | None) -> av.VideoFrame:
    """The moment of the frame's first field. What does not move keeps both fields, and a progressive frame is as it is.

    The following frame stands in for the one before, which is not decoded after a skip to a keyframe.
    """
    if not (frame.interlaced_frame or order):
        return frame
    graph = av.filter.Graph()
    source = graph.add(
        "buffer",
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/25"
        f":colorspace={int(frame.colorspace)}:range={int(frame.color_range)}",
    )
    bwdif = graph.add("bwdif", f"mode=send_frame:parity={'auto' if frame.interlaced_frame else order}")
    graph.link_nodes(source, bwdif, graph.add("buffersink")).configure()
    if following is None or _layout(following) != _layout(frame):
        graph.push(frame)
        graph.push(frame)  # bwdif makes its first frame from one field alone
    else:
        for each in (following, frame, following):
            graph.push(each)
        graph.pull()  # that of the stand-in
    return cast(av.VideoFrame, graph.pull())


def _layout(frame: av.VideoFrame) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name
