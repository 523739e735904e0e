if host_machine.cpu_family() != 'x86_64'
  test('simulate', sh, args: [skip_because, 'its fibers need x86-64'], suite: 'sim')
  subdir_done()
endif

# The product is compiled again, with chunks so small that a tiny model has several. libuv and UCX lend only
# their headers, so a call that world/ does not fake fails to link.
simulated_product = [daemon_sources, libdsparam_sources, messages]
foreach name : ['address', 'channel', 'data', 'export_plan', 'frame', 'invitation', 'job_state', 'key', 'layout', 'locator', 'long_link', 'loop', 'match', 'metrics', 'packet', 'send_queue', 'slice', 'user_state']
  simulated_product += files('../../proto/@0@.c'.format(name))
endforeach

wrapped = []
foreach name : [
  'dsp_bootstrap_begin', 'dsp_cli_exit', '_Exit', 'dsp_ledger_apply', 'dsp_ledger_next_action', 'dsp_node_pull_on_values',
  'dsp_node_sum_begin', 'dsp_now_s', 'dsp_store_add',
  'dsp_daemon_execute', 'dsp_in_sync_close', 'dsp_job_dir_open', 'dsp_recovery_begin', 'dsp_replication_start',
  'dsp_steps_confirm',
  'dsp_commit_record_spread', 'dsp_in_sync_has_copy', 'dsp_replica_advance', 'dsp_replica_is_filled',
  'dsp_term_forbid_successor', 'dsp_term_root', 'dsp_workers_cork',
  'flock', 'fsync', 'main', 'poll', 'randombytes_buf', 'rename',
  'clock_gettime', 'close', 'mkdir', 'usleep', 'write',
]
  wrapped += '-Wl,--wrap=' + name
endforeach

simulate = executable(
  'simulate',
  simulated_product,
  '../device/emulator/fiber.c',
  '../../server/io/control_socket.c',
  'cluster.c',
  'commits.c',
  'copies.c',
  'coverage.c',
  'faults.c',
  'follower.c',
  'full_disk.c',
  'heads.c',
  'job.c',
  'job_files.c',
  'liveness.c',
  'lookahead.c',
  'main.c',
  'main_role.c',
  'operator.c',
  'oracle.c',
  'planted.c',
  'rates.c',
  'reference.c',
  'replica.c',
  'requests.c',
  'run.c',
  'sessions.c',
  'sickness.c',
  'stream.c',
  'survivors.c',
  'trainer.c',
  'user_state.c',
  'worker.c',
  'world/watchdog.c',
  'world/disk.c',
  'world/exporter.c',
  'world/gateway.c',
  'world/handles.c',
  'world/kernel.c',
  'world/loop.c',
  'world/network.c',
  'world/pipe.c',
  'world/region.c',
  'world/socket.c',
  'world/system.c',
  'world/tcp.c',
  'world/tls.c',
  'world/transport.c',
  'world/ucx.c',
  c_args: ['-DSTACK_BYTES=((size_t)128 << 10)', '-DDSP_CHUNK_ELEMENTS=16', '-DDSP_BACKLOG_BYTES=((size_t)2600)', '-DDSP_POSITION_BLOB_BYTES=((size_t)400)'],
  link_args: wrapped,
  include_directories: public_headers,
  dependencies: [cpu, ledger, libuv.partial_dependency(compile_args: true), protobuf_c, sodium, ucx],
)

seeds = get_option('b_sanitize') == 'none' ? '1000' : '500'
test('simulate', simulate, args: ['--count', seeds], suite: 'sim', timeout: 300)
if get_option('b_sanitize') == 'none'
  test('planted faults', simulate, args: ['--planted', '6', '--count', '3000'], suite: 'sim', timeout: 300)
endif
