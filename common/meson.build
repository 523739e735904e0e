build_info = configure_file(
  output: 'build_info.h',
  configuration: {
    'DSP_VERSION': '"@0@"'.format(meson.project_version()),
    'DSP_SELF_CONTAINED': get_option('self_contained').to_int(),
    'DSP_MODULE_DIR': '"@0@"'.format(lib_name / 'dsparam'),
  },
)

common_deps = [jansson, libdl, libm, threads]
common = declare_dependency(
  link_with: static_library(
    'common',
    'base.c',
    'cli.c',
    'cpus.c',
    'cuda_module.c',
    'device.c',
    'error.c',
    'file.c',
    'group_options.c',
    'log.c',
    'loss_scale.c',
    'optimizer.c',
    'safetensors.c',
    'service.c',
    'settings.c',
    'text.c',
    include_directories: root,
    dependencies: common_deps,
  ),
  include_directories: root,
  dependencies: common_deps,
)

if not wheel
  install_headers('include/dsparam_error.h')
endif
