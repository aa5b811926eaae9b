plugin: example

plugins:
  example:
    library: ./libanynpu_example.so
    options: {devices: 4}
