#!/bin/sh
# Triton's container skips a GPU under compute capability 7.5, and would then serve from the CPU.
gpus=$(nvidia-smi --query-gpu=compute_cap,name --format=csv,noheader) || exit
echo "$gpus" | awk -F, '$1 + 0 >= 7.5 { found = 1 } END { exit !found }' && exit
echo "This Triton needs a GPU of compute capability 7.5 or more, such as a T4, and found:" >&2
echo "$gpus" >&2
echo "Run 'pathembed serve' outside Docker, or embed without --triton." >&2
exit 1
