# Huawei Ascend 910, A2, A3 and 950, on CANN 8 or 9. Source CANN's set_env.sh first.
# docs/vendors.md lists what each chip runs natively.
plugin: ascend

plugins:
  ascend:
    options:
      # Reductions and operators give the same bits on every run, at some cost in speed. Beside
      # torch_npu this is left to torch.use_deterministic_algorithms.
      deterministic: true

      # Use CANN's fused matmul and collective operators where the chip has them. Turn this off
      # if the cards of one host are not all linked by HCCS, or if another library runs such
      # operators on an A2.
      fused_ops: true

      # The folder that holds CANN's lib64. By default: $ASCEND_HOME_PATH, $ASCEND_TOOLKIT_HOME,
      # the system's library path, then the usual folders under /usr/local/Ascend.
      # sdk_path: /usr/local/Ascend/cann

      # A file for aclInit, with CANN's own dump or profiling settings.
      # acl_json: ./acl.json

      # The library that runs graphs on GE. By default the installed one, if anynpu was built
      # with ANYNPU_CANN_GE; without it, graphs run op by op.
      # ge_library: ./libanynpu_ge.so
