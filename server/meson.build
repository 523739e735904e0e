subdir('config')

ledger = declare_dependency(
  link_with: static_library(
    'ledger',
    'ledger/advance.c',
    'ledger/assign.c',
    'ledger/blame.c',
    'ledger/claims.c',
    'ledger/cost.c',
    'ledger/data.c',
    'ledger/decide.c',
    'ledger/inspect.c',
    'ledger/ledger.c',
    'ledger/order.c',
    'ledger/outliers.c',
    'ledger/planner.c',
    'ledger/rank.c',
    'ledger/reproducible.c',
    'ledger/samples.c',
    'ledger/stats.c',
    'ledger/validation.c',
    dependencies: config,
  ),
  dependencies: config,
)

tensorboard = custom_target(
  'tensorboard.pb-c',
  input: 'tensorboard.proto',
  output: ['tensorboard.pb-c.c', 'tensorboard.pb-c.h'],
  command: [find_program('protoc-c', 'protoc'), '--proto_path=@CURRENT_SOURCE_DIR@', '--c_out=@OUTDIR@', '@PLAINNAME@'],
)

# The simulator runs these too, over a fake libuv.
daemon_sources = files(
  'checkpoint/curve.c',
  'checkpoint/directory.c',
  'checkpoint/manifest.c',
  'checkpoint/user_state_file.c',
  'head/admin.c',
  'head/admission.c',
  'head/bootstrap.c',
  'head/change.c',
  'head/change_log.c',
  'head/checkpointer.c',
  'head/conn.c',
  'head/dispatch.c',
  'head/events.c',
  'head/export.c',
  'head/faults.c',
  'head/findings.c',
  'head/head.c',
  'head/job.c',
  'head/lifecycle.c',
  'head/main_role.c',
  'head/rates.c',
  'head/set.c',
  'head/shards.c',
  'head/snapshot.c',
  'head/spec.c',
  'head/status.c',
  'head/step_log.c',
  'head/steps.c',
  'head/transfer.c',
  'head/update.c',
  'head/waits.c',
  'head/watch.c',
  'head/workers.c',
  'io/job_dir.c',
  'io/logs.c',
  'io/record_file.c',
  'io/tensorboard.c',
  'io/work_queue.c',
  'shard/admit.c',
  'shard/apply.c',
  'shard/buffer_pool.c',
  'shard/echo.c',
  'shard/memory.c',
  'shard/op.c',
  'shard/peer.c',
  'shard/pull.c',
  'shard/push.c',
  'shard/shard.c',
  'shard/store.c',
  'exit.c',
  'main.c',
  'shard_server.c',
) + [tensorboard]

client = declare_dependency(
  link_with: static_library('client', 'client.c', 'monitor/metrics.c', dependencies: proto),
  dependencies: proto,
)
ctl = declare_dependency(link_with: static_library('ctl', 'ctl/view.c', dependencies: client), dependencies: client)
dsparamd_parts = declare_dependency(
  sources: [daemon_sources, files('io/control_socket.c', 'monitor/exporter.c', 'monitor/watchdog.c')],
  dependencies: [client, ledger, proto, cpu, microhttpd],
)
dsctl_parts = declare_dependency(
  sources: files(
    'ctl/canvas.c',
    'ctl/dashboard.c',
    'ctl/diff.c',
    'ctl/dsctl.c',
    'ctl/plan.c',
    'ctl/plan_view.c',
    'ctl/terminal.c',
    'ctl/top.c',
  ),
  dependencies: [ctl, config],
)
dsrun_parts = declare_dependency(
  sources: files(
    'ctl/child.c',
    'ctl/dsrun.c',
    'ctl/launch.c',
    'ctl/processes.c',
    'ctl/progress_bar.c',
    'ctl/status_poll.c',
    'ctl/supervisor.c',
  ),
  dependencies: ctl,
)
