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
if not cc.has_header_symbol('semaphore.h', 'sem_clockwait', args: '-D_GNU_SOURCE')
  add_project_arguments('-include', meson.project_source_root() / 'common/old_glibc.h', language: 'c')
endif

root = include_directories('.', 'common/include')

# A wheel has an installed tree of its own inside the Python package, without what only a system has use for.
wheel = get_option('wheel')
if wheel
  package_dir = import('python').find_installation().get_install_dir(pure: false) / 'dsparam'
  lib_name = 'lib'
  bin_dir = package_dir / 'native/bin'
  lib_dir = package_dir / 'native' / lib_name
  share_dir = package_dir / 'native/share/dsparam'
else
  lib_name = get_option('libdir')
  bin_dir = get_option('bindir')
  lib_dir = lib_name
  share_dir = get_option('datadir') / 'dsparam'
endif

# The oldest versions are Ubuntu 22.04's, and tests/oldest builds with them. stb has no releases.
libraries = {
  'jansson': ['2.13.1', 'libjansson-dev'],
  'libmicrohttpd': ['0.9.75', 'libmicrohttpd-dev'],
  'libprotobuf-c': ['1.3.3', 'libprotobuf-c-dev protobuf-c-compiler'],
  'libsodium': ['1.0.18', 'libsodium-dev'],
  'libuv': ['1.43', 'libuv1-dev'],
  'openblas': ['0.3.20', 'libopenblas-dev'],
  'openssl': ['3.0', 'libssl-dev'],
  'stb': ['0', 'libstb-dev'],
  'ucx': ['1.12', 'libucx-dev'],
  'zlib': ['1.2.11', 'zlib1g-dev'],
}

# All at once and by name, since `pip install` brings people here who have never seen deploy/setup.
missing = []
too_old = []
foreach name, needs : libraries
  found = dependency(name, required: false, method: 'pkg-config')
  if not found.found()
    missing += needs[1]
  elif found.version().version_compare('< ' + needs[0])
    too_old += '@0@ is @1@, and must be @2@ or newer'.format(name, found.version(), needs[0])
  endif
endforeach
if missing.length() > 0
  error('Libraries are missing. On Debian or Ubuntu: apt-get install pkg-config ' + ' '.join(missing))
elif too_old.length() > 0
  error('Libraries are too old: ' + '; '.join(too_old))
endif

libdl = cc.find_library('dl', required: false)
libm = cc.find_library('m')
threads = dependency('threads')
jansson = dependency('jansson')
libuv = dependency('libuv')
microhttpd = dependency('libmicrohttpd')
openblas = dependency('openblas', include_type: 'system')
openssl = dependency('openssl')
protobuf_c = dependency('libprotobuf-c')
sodium = dependency('libsodium')
# Only the headers: proto/ucx.c loads the library itself.
ucx = dependency('ucx', include_type: 'system').partial_dependency(compile_args: true)

subdir('common')
subdir('cpu')
subdir('cuda')
subdir('proto')
subdir('server')
subdir('worker')

# The programs are made here so that they lie side by side in the build directory, as they do once installed.
program = {'install': true, 'install_dir': bin_dir}
dsparamd = executable('dsparamd', dependencies: dsparamd_parts, kwargs: program)
dsctl = executable('dsctl', dependencies: dsctl_parts, kwargs: program)
dsrun = executable('dsrun', dependencies: dsrun_parts, kwargs: program)
dsworker = executable(
  'dsworker',
  dependencies: dsworker_parts,
  install_rpath: '$ORIGIN/..' / lib_name,
  build_rpath: wheel ? '$ORIGIN/..' / lib_name : '', # meson-python may take the file as it was built.
  kwargs: program,
)

if wheel
  subdir('worker/python')
endif
subdir('deploy')
subdir('examples')
subdir('tests')
