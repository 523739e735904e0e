emulator_library = static_library(
  'emulator',
  'capacity.c',
  'cublas.c',
  'driver.c',
  'faults.c',
  'fiber.c',
  'grid.c',
  'kernels.cpp',
  'layers.cpp',
  'machine.c',
  'memory.c',
  'stream.c',
  'warp.c',
  cuda_host_sources,
  c_args: ['-Ddlopen=emulated_dlopen', '-Ddlsym=emulated_dlsym', '-Ddlerror=emulated_dlerror'], # See cublas.c.
  cpp_args: ['-ffp-contract=off', '-fno-strict-aliasing'],
  dependencies: [cpu, cuda_headers],
  gnu_symbol_visibility: 'hidden',
  override_options: ['cpp_std=c++17'],
)
emulator = declare_dependency(link_with: emulator_library, dependencies: [cpu, cuda_headers])

# For DSPARAM_CUDA_MODULE.
emulated_module = shared_module('dsparam-cuda-emulated', link_whole: emulator_library, dependencies: cpu)
