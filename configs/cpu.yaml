# Plain CPUs: shared memory inside a host, Gloo between hosts. This is also the built-in default.
plugin: cpu

plugins:
  cpu:
    options:
      # false holds the plugin's own kernels to AVX2.
      # avx512: true

      # How many `npu` devices to show. They all share the host's memory.
      # Default: 8, or LOCAL_WORLD_SIZE if that is larger.
      # devices: 8

      # Ranks with different values never share memory, even on one host.
      # host_id: a

      # Whether large matmuls run on oneDNN rather than on the plugin's Highway kernels.
      # Default: where oneDNN has AMX, SVE or Arm Compute Library kernels.
      # onednn: true

# Records calls for `python -m anynpu replay`.
# dump: {dir: ./dump, ops: [matmul_all_reduce], tensors: true}
