public_headers = include_directories('include', '../common/include')

# The simulator runs these too.
libdsparam_sources = files(
  'lib/api.c',
  'lib/batching.c',
  'lib/declaration.c',
  'lib/dispatch.c',
  'lib/echo.c',
  'lib/exchange.c',
  'lib/flow_control.c',
  'lib/follower.c',
  'lib/gpu_paths.c',
  'lib/gpu_probe.c',
  'lib/inner.c',
  'lib/join.c',
  'lib/leases.c',
  'lib/local_states.c',
  'lib/local_step.c',
  'lib/next.c',
  'lib/progress.c',
  'lib/pull.c',
  'lib/push.c',
  'lib/report.c',
  'lib/rounds.c',
  'lib/session.c',
  'lib/sized.c',
  'lib/staging.c',
  'lib/step.c',
  'lib/stream.c',
  'lib/sum.c',
  'lib/vectors.c',
  'lib/window.c',
)
shared_libdsparam = shared_library(
  'dsparam',
  libdsparam_sources,
  include_directories: public_headers,
  dependencies: [cpu, proto],
  version: wheel ? '0' : meson.project_version(), # A wheel cannot hold the link from the short name.
  install: true,
  install_dir: lib_dir,
)
libdsparam = declare_dependency(link_with: shared_libdsparam, include_directories: public_headers)

if not wheel
  install_headers('include/dsparam.h')
  import('pkgconfig').generate(
    name: 'dsparam',
    description: 'Makes a program a worker of a dsparam training job',
    libraries: ['-L${libdir}', '-ldsparam'],
  )
endif

subdir('data')
subdir('models')
subdir('dsworker')
