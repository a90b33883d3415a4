#!/bin/sh
# The image's entrypoint: runs its arguments as an ordinary user who can write to the workspace.
set -eu

if [ "$(id -u)" != 0 ]; then
    exec tini -s -- "$@"
fi

# A freshly mounted volume belongs to root. Only its top folder is handed over: what is in it stays as it is.
workspace=${WARMTALK_WORKSPACE:-/workspace}
mkdir -p "$workspace"
if [ "$(stat -L -c %u "$workspace")" = 0 ]; then
    chown warmtalk: "$workspace" || true  # where this is refused, the restore says whether it matters
fi

# A folder that belongs to a user of the host stays theirs, and so does all that is written to it.
user=$(stat -L -c %u "$workspace")
group=$(stat -L -c %g "$workspace")
if [ "$user" = 0 ]; then user=warmtalk; fi
if [ "$group" = 0 ]; then group=warmtalk; fi
exec setpriv --reuid "$user" --regid "$group" --clear-groups --no-new-privs tini -s -- "$@"
