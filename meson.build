project(
  'dsparam', 'c',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>= 0.61',
  default_options: ['c_std=gnu17', 'buildtype=debugoptimized', 'warning_level=2'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  '-fvisibility=hidden',
  cc.get_supported_arguments('-Wshadow', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wformat=2', '-Wvla'),
  language: 'c',
)

root = include_directories('.', 'common/include')
module_dir = get_option('libdir') / 'dsparam'

# All at once and by name, since `pip install` brings people here who have never seen deploy/setup.
missing = []
foreach name, package : {
  'jansson': 'libjansson-dev',
  'libmicrohttpd': 'libmicrohttpd-dev',
  'libprotobuf-c': 'libprotobuf-c-dev protobuf-c-compiler',
  'libsodium': 'libsodium-dev',
  'libuv': 'libuv1-dev',
  'openblas': 'libopenblas-dev',
  'stb': 'libstb-dev',
  'ucx': 'libucx-dev',
  'zlib': 'zlib1g-dev',
}
  missing += dependency(name, required: false, method: 'pkg-config').found() ? [] : package
endforeach
if missing.length() > 0
  error('Libraries are missing. On Debian or Ubuntu: apt-get install pkg-config ' + ' '.join(missing))
endif

libdl = cc.find_library('dl', required: false)
libm = cc.find_library('m')
threads = dependency('threads')
jansson = dependency('jansson')
libuv = dependency('libuv', version: '>= 1.43')
microhttpd = dependency('libmicrohttpd', version: '>= 0.9.75')
openblas = dependency('openblas', include_type: 'system')
protobuf_c = dependency('libprotobuf-c')
sodium = dependency('libsodium')
# Only the headers: proto/ucx.c loads the library itself.
ucx = dependency('ucx', version: '>= 1.12').partial_dependency(compile_args: true)

subdir('common')
subdir('cpu')
subdir('cuda')
subdir('proto')
subdir('server')
subdir('worker')

# The programs are made here so that they lie side by side in the build directory, as they do once installed.
dsparamd = executable('dsparamd', dependencies: dsparamd_parts, install: true)
dsctl = executable('dsctl', dependencies: dsctl_parts, install: true)
dsrun = executable('dsrun', dependencies: dsrun_parts, install: true)
dsworker = executable(
  'dsworker',
  dependencies: dsworker_parts,
  install: true,
  install_rpath: '$ORIGIN/..' / get_option('libdir'),
)

if get_option('wheel')
  subdir('worker/python')
endif
subdir('deploy')
subdir('examples')
subdir('tests')
