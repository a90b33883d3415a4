"""Which user of this machine is at the other end of a loopback connection, from Linux's sock_diag(7)."""

import os
import pwd
import socket
import struct
from collections.abc import Iterable

from warmtalk.errors import InputError

PEER_UID = "peer_uid"  # its key in a request's `scope["state"]`

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _TCP_LISTEN = 4, 20, 1, 10
_ANY_STATE, _NO_COOKIE = 2**32 - 1, b"\xff" * 8
_HEADER = struct.Struct("=IHH8x")  # nlmsghdr: length, type, flags
_REQUEST = struct.Struct("=BB2xI2s2s16s16s4x8s")  # inet_diag_req_v2: family, protocol, states, ports, addresses, cookie
_ANSWER = struct.Struct("=xB62xII")  # inet_diag_msg: state, uid, inode


def peer_uid(connection: socket.socket) -> int | None:
    """None if the other end is not an open socket of this machine, or if the system does not tell."""
    try:
        family, ends = connection.family, (connection.getpeername(), connection.getsockname())
        ports, addresses = [end[1].to_bytes(2) for end in ends], [socket.inet_pton(family, end[0]) for end in ends]
        request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ANY_STATE, *ports, *addresses, _NO_COOKIE)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + request)
            answer = kernel.recv(8192, socket.MSG_DONTWAIT)  # the kernel has answered by the time `send` returns
    except (OSError, AttributeError):  # only Linux has AF_NETLINK
        return None
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, uid, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # A socket that has been closed has no inode, and shows as root's. Once it is gone, a listener may match instead.
    return uid if inode and state != _TCP_LISTEN else None


def can_tell_peers(host: str) -> bool:
    """Whether `peer_uid` works at this loopback address. A sandbox may not offer sock_diag."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with (
        socket.create_server((host, 0), family=family) as listener,
        socket.create_connection(listener.getsockname()[:2]),
        listener.accept()[0] as connection,
    ):
        return peer_uid(connection) == os.geteuid()


def trusted_uids(users: Iterable[str]) -> set[int]:
    """The named users, the server's own, and root, who can read its files anyway."""
    try:
        return {0, os.geteuid(), *(int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid for user in users)}
    except KeyError as error:
        raise InputError(f"server.users names a user that this machine lacks ({error.args[0]}).") from None


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
