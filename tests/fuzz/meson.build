# Only tests/fuzz/run builds these, with clang. Other builds list them so that clang-tidy can read them.
fuzz_server = declare_dependency(
  link_with: static_library(
    'server',
    '../../server/checkpoint/curve.c',
    '../../server/checkpoint/manifest.c',
    '../../server/checkpoint/user_state_file.c',
    '../../server/head/admin.c',
    '../../server/head/agreed.c',
    '../../server/head/change.c',
    '../../server/head/change_log.c',
    '../../server/head/events.c',
    '../../server/head/invitations.c',
    '../../server/head/rates.c',
    '../../server/head/set.c',
    '../../server/head/whole_batches.c',
    '../../server/io/control_socket.c',
    '../../server/io/record_file.c',
    dependencies: proto,
    build_by_default: false,
  ),
  dependencies: [proto, config],
)
fuzz_targets = {
  'address': declare_dependency(dependencies: proto, link_args: '-Wl,--wrap=getaddrinfo'),
  'config': config,
  'control': fuzz_server,
  'frames': proto,
  'hjson': config,
  'images': data,
  'invitation': proto,
  'join': fuzz_server,
  'manifest': fuzz_server,
  'packet': proto,
  'requests': [fuzz_server, ledger],
  'safetensors': fuzz_server,
  'states': fuzz_server,
  'text': data,
  'tunnel': proto,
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
