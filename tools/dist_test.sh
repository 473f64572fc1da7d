#!/usr/bin/env bash
# Evaluates with one process per device. It reads the same variables as dist_train.sh.
set -euo pipefail
if [[ ${2:-} =~ ^[0-9]+$ ]]; then
    set -- "$1" "$@"  # a work directory stands for both the config and the checkpoint
elif [[ ! ${3:-} =~ ^[0-9]+$ ]]; then
    echo "usage: $0 {CONFIG CHECKPOINT | WORK_DIR} PROCESSES [flags of test.py]" >&2
    exit 2
fi

exec torchrun --nproc-per-node "$3" --nnodes "${NNODES:-1}" --node-rank "${NODE_RANK:-0}" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${PORT:-29500}" \
    "$(dirname "$0")/test.py" "$1" "$2" "${@:4}"
