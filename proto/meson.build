messages = custom_target(
  'control.pb-c',
  input: 'control.proto',
  output: ['control.pb-c.c', 'control.pb-c.h'],
  command: [find_program('protoc-c', 'protoc'), '--proto_path=@CURRENT_SOURCE_DIR@', '--c_out=@OUTDIR@', '@PLAINNAME@'],
)

proto_deps = [common, libuv, protobuf_c, sodium, ucx]
proto = declare_dependency(
  link_with: static_library(
    'proto',
    messages,
    'address.c',
    'channel.c',
    'data.c',
    'export_plan.c',
    'frame.c',
    'handshake.c',
    'job_state.c',
    'layout.c',
    'lending.c',
    'local_transport.c',
    'locator.c',
    'loop.c',
    'match.c',
    'metrics.c',
    'packet.c',
    'region.c',
    'slice.c',
    'user_state.c',
    'transport.c',
    'ucx.c',
    'ucx_library.c',
    'ucx_transport.c',
    dependencies: proto_deps,
  ),
  sources: messages[1],
  dependencies: proto_deps,
)
