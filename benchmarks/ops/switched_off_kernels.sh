#!/bin/sh
# Checks and times the kernels that are switched off until they have run on a GPU. Run it in the repository's root.
# The argument is a folder for the results. A part that fails or hangs does not stop the others.
out=${1:?give a folder for the results}
mkdir -p "$out" || exit
failed=0

part() {
  name=$1 seconds=$2
  shift 2
  timeout -k 5 "$seconds" "$@" >"$out/$name.txt" 2>&1 && result=passed || { result=FAILED failed=1; }
  cat "$out/$name.txt"
  echo "== $name $result" | tee -a "$out/summary.txt"
}

: >"$out/summary.txt"
part attention 100 python benchmarks/ops/decode_attention.py --csv "$out/attention.csv"
part delta_rule 50 python benchmarks/ops/decode_delta_rule.py
part matmul 100 python benchmarks/kernel_variants.py --csv "$out/matmul.csv"
part tests 240 pytest -q -m gpu -k "not candidate" tests/kernels/tuning/test_attention_tuning.py \
  tests/kernels/ops/test_tiled_attention.py tests/kernels/ops/test_attention_options.py \
  tests/kernels/ops/test_hopper_kernels.py tests/kernels/ops/test_deferred_state.py tests/kernels/ops/test_saturation.py
cat "$out/summary.txt"
exit $failed
