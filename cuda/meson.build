# nvcc runs as a generator: Meson 1.0's own CUDA support does not rebuild a .cu file when a header changes.
nvcc = find_program('nvcc', required: get_option('cuda'))
have_cuda = false
if not nvcc.found()
  subdir_done()
endif

nvcc_args = ['-std=c++17', '-O2', '-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra']
nvcc_args += '-Xcompiler=-fno-exceptions,-fno-threadsafe-statics' # So that the module needs no C++ library.
nvcc_args += '-Xptxas=--warn-on-spills,--warn-on-local-memory-usage' # Kernels keep to registers.
if get_option('werror')
  nvcc_args += ['-Werror=all-warnings', '-Xcompiler=-Werror']
endif

oldest = 0
newest = 0
foreach name : get_option('gpu_architectures')
  nvcc_args += '-gencode=arch=compute_@0@,code=sm_@0@'.format(name)
  oldest = oldest == 0 or name.to_int() < oldest ? name.to_int() : oldest
  newest = name.to_int() > newest ? name.to_int() : newest
endforeach
nvcc_args += '-gencode=arch=compute_@0@,code=compute_@0@'.format(newest)

# Compiling nothing shows whether nvcc takes our options and the host's compiler, and where its toolkit is.
probe = run_command(
  nvcc, nvcc_args, '--verbose', '--pre-include=cublas_v2.h',
  '-x', 'cu', '-c', '/dev/null', '-o', meson.current_build_dir() / 'probe.o',
  check: false,
)
if probe.returncode() != 0
  complaint = 'nvcc cannot build the CUDA module, which needs CUDA 11.8 or newer, with the headers of cuBLAS:'
  foreach line : probe.stderr().strip().split('\n')
    complaint += line.startswith('#') ? '' : '\n' + line
  endforeach
  assert(not get_option('cuda').enabled(), complaint)
  warning(complaint)
  subdir_done()
endif

toolkit_includes = []
toolkit_libraries = []
foreach line : probe.stderr().split('\n')
  if line.startswith('#$ INCLUDES=') or line.startswith('#$ LIBRARIES=')
    foreach word : line.replace('"', ' ').replace('=', ' ').split()
      if word.startswith('-I')
        toolkit_includes += '-isystem' + word.substring(2)
      elif word.startswith('-L')
        toolkit_libraries += word.substring(2)
      endif
    endforeach
  endif
endforeach

# A wheel runs on other machines, where a toolkit is in its usual place if anywhere.
cublas_dir = get_option('self_contained') ? '/usr/local/cuda/lib64' : toolkit_libraries.get(-1, '.')

# tests/device builds the same sources against an emulated GPU.
have_cuda = true
cuda_host_sources = files(
  'blas.c',
  'driver.c',
  'gpu.c',
  'layers.c',
  'linear.c',
  'module.c',
  'queue.c',
  'shared_memory.c',
  'sharing.c',
  'step.c',
)
cuda_headers = declare_dependency(
  compile_args: [
    toolkit_includes,
    '-DDSP_CUDA_OLDEST=@0@'.format(oldest),
    '-DDSP_CUDA_LIBRARIES="@0@"'.format(cublas_dir),
  ],
)

# A step's kernels wait for memory, so it costs them nothing to round as the CPU device does.
step_kernels = files('merge.cu', 'narrow.cu', 'reduce.cu', 'update.cu')
step_kernel_args = ['--fmad=false']
nvcc_args += ['-I' + meson.project_source_root(), '-I' + meson.project_source_root() / 'common/include']

compile_kernels = generator(
  nvcc,
  arguments: [nvcc_args, '@EXTRA_ARGS@', '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
  output: '@PLAINNAME@.o',
  depfile: '@PLAINNAME@.d',
)

cuda_module = shared_module(
  'dsparam-cuda',
  cuda_host_sources,
  compile_kernels.process(step_kernels, extra_args: step_kernel_args),
  compile_kernels.process('attention.cu', 'elementwise.cu', 'embed.cu', 'loss.cu', 'norm.cu'),
  dependencies: [
    common,
    cuda_headers,
    cc.find_library('cudart_static', dirs: toolkit_libraries),
    cc.find_library('rt', required: false),
  ],
  link_args: '-Wl,--exclude-libs,ALL',
  install: true,
  install_dir: lib_dir / 'dsparam',
)
