test('wire', executable('test_wire', 'test_wire.c', dependencies: [proto, cmocka]), suite: 'proto')
test('channel', executable('test_channel', 'test_channel.c', dependencies: [proto, cmocka]), suite: 'proto')
test('tls', executable('test_tls', 'test_tls.c', dependencies: [proto, cmocka]), suite: 'proto')
test('transport', executable('test_transport', 'test_transport.c', dependencies: [proto, cmocka]), suite: 'proto')

# For LD_LIBRARY_PATH.
real_ucx = dependency('ucx').get_variable(pkgconfig: 'libdir') / 'libucp.so.0'
shared_library(
  'ucp',
  'fake_ucx.c',
  soversion: '0',
  c_args: '-DREAL_UCX="@0@"'.format(real_ucx),
  include_directories: root,
  dependencies: [libdl, ucx],
)
