# Only tests/fuzz/run builds these, with clang. Other builds list them so that clang-tidy can read them.
fuzz_server = declare_dependency(
  link_with: static_library(
    'server',
    '../../server/checkpoint/curve.c',
    '../../server/checkpoint/manifest.c',
    '../../server/checkpoint/user_state_file.c',
    '../../server/io/control_socket.c',
    '../../server/head/change.c',
    dependencies: proto,
    build_by_default: false,
  ),
  dependencies: proto,
)
fuzz_targets = {
  'address': declare_dependency(dependencies: proto, link_args: '-Wl,--wrap=getaddrinfo'),
  'config': config,
  'control': fuzz_server,
  'frames': proto,
  'hjson': config,
  'images': data,
  'join': proto,
  'manifest': fuzz_server,
  'packet': proto,
  'requests': fuzz_server,
  'safetensors': fuzz_server,
  'states': fuzz_server,
  'text': data,
}

fuzz = static_library('fuzz', 'fuzz.c', dependencies: common, build_by_default: false)
foreach name, parts : fuzz_targets
  executable(
    'fuzz_' + name,
    'fuzz_' + name + '.c',
    dependencies: parts,
    link_whole: fuzz,
    link_args: '-fsanitize=fuzzer',
    build_by_default: false,
  )
endforeach
