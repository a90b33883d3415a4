#!/bin/sh
# Installs and restores whatever is missing, then serves. Arguments go to `warmtalk up`, such as --port 8000.
set -eu

# The server runs in the clone, where its workspace is. A relative path is relative to the caller's folder.
absolute() {
    case $1 in "" | - | /* | "~"*) printf %s "$1" ;; *) printf %s "$PWD/$1" ;; esac
}
adopt_weights() {
    [ ! -L workspace/weights ] && [ -z "$(ls -A workspace/weights 2>/dev/null)" ] || return 0
    for folder in weights ../weights; do
        [ -d $folder/Wan2.1-I2V-14B-480P ] || continue
        mkdir -p workspace
        [ ! -d workspace/weights ] || rmdir workspace/weights
        ln -sr $folder workspace/weights
        echo "Adopting the weights in $(realpath $folder), as $PWD/workspace/weights." >&2
        return
    done
}

paths=0 # how many of the next words are paths
for word; do
    shift
    case $word in
        --profile | --workspace | --weights | --lora | --from) paths=1 ;;
        --profile=* | --workspace=* | --weights=* | --lora=* | --from=*) word=${word%%=*}=$(absolute "${word#*=}") ;;
        --calibrate-with) paths=2 ;;
        --calibrate-with=*) word=${word%%=*}=$(absolute "${word#*=}") paths=1 ;;
        --*) paths=0 ;;
        *) [ $paths -eq 0 ] || word=$(absolute "$word") paths=$((paths - 1)) ;;
    esac
    set -- "$@" "$word"
done
[ -z "${WARMTALK_PROFILE:-}" ] || WARMTALK_PROFILE=$(absolute "$WARMTALK_PROFILE")
[ -z "${WARMTALK_WORKSPACE:-}" ] || WARMTALK_WORKSPACE=$(absolute "$WARMTALK_WORKSPACE")
[ -z "${WARMTALK_WEIGHTS:-}" ] || WARMTALK_WEIGHTS=$(absolute "$WARMTALK_WEIGHTS")
cd "$(dirname "$0")"

case " $* " in
    *" --tiny "*) ;; # the H100's sizes would take a CPU hours
    *) [ -n "${WARMTALK_TINY:-}" ] || export WARMTALK_PROFILE="${WARMTALK_PROFILE:-profiles/h100.yaml}" ;;
esac

# Published weights in or beside the clone are linked into a default workspace that has none.
case " $* " in
    *" --tiny "* | *" --stand-in "* | *" --weights"[" ="]* | *" --workspace"[" ="]* | *" --help "*) ;;
    *) [ -n "${WARMTALK_TINY:-}${WARMTALK_STAND_IN:-}${WARMTALK_WEIGHTS:-}${WARMTALK_WORKSPACE:-}" ] || adopt_weights ;;
esac
exec python3 -m bootstrap up "$@"
