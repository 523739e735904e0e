# PyTorch opens the driver by this name, and gets the copy that is loaded already.
shared_library(
  'cuda',
  'devices.c',
  'memory.c',
  'streams.c',
  soversion: '1',
  build_rpath: '$ORIGIN/../emulator',
  dependencies: [common, cuda_headers],
)
