# Cambricon MLU cards, through Neuware (CNToolkit 3 or 4, with CNCL and CNNL).
plugin: cambricon

plugins:
  cambricon:
    options:
      # The folder that holds lib64/libcnrt.so; no other is then tried.
      # Default: $NEUWARE_HOME, the system's library path, /usr/local/neuware.
      # sdk_path: /usr/local/neuware

# Records calls for `python -m anynpu replay`.
# dump: {dir: ./dump, ops: [matmul_all_reduce], tensors: true}
