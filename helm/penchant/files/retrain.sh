# Dump the store, go on from the serving version, and publish unless the gate holds the result back.
# The arguments are those of `penchant train`.
set -eu
penchant dump --out log.parquet --items items.jsonl
if [ -s items.jsonl ]; then
  set -- --items items.jsonl "$@"
fi
exec penchant train --events log.parquet "$@"
