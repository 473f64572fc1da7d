#!/usr/bin/env bash
# Trains with one process per device. On several machines, run it on each, with NNODES, NODE_RANK
# and MASTER_ADDR set.
set -euo pipefail
if [[ $# -lt 2 || ! $2 =~ ^[0-9]+$ ]]; then
    echo "usage: $0 CONFIG|WORK_DIR PROCESSES [flags of train.py]" >&2
    exit 2
fi

exec torchrun --nproc-per-node "$2" --nnodes "${NNODES:-1}" --node-rank "${NODE_RANK:-0}" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${PORT:-29500}" \
    "$(dirname "$0")/train.py" "$1" "${@:3}"
