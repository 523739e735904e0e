subdir('config')

ledger = declare_dependency(
  link_with: static_library(
    'ledger',
    'ledger/blame.c',
    'ledger/claims.c',
    'ledger/deal.c',
    'ledger/decide.c',
    'ledger/fixed.c',
    'ledger/ledger.c',
    'ledger/order.c',
    'ledger/planner.c',
    'ledger/samples.c',
    'ledger/settle.c',
    'ledger/showing.c',
    'ledger/validate.c',
    dependencies: config,
  ),
  dependencies: config,
)

events = custom_target(
  'events.pb-c',
  input: 'events.proto',
  output: ['events.pb-c.c', 'events.pb-c.h'],
  command: [find_program('protoc-c', 'protoc'), '--proto_path=@CURRENT_SOURCE_DIR@', '--c_out=@OUTDIR@', '@PLAINNAME@'],
)

# The simulator runs these too, over a fake libuv.
daemon_sources = files(
  'annex/annex.c',
  'checkpoint/directory.c',
  'checkpoint/curve.c',
  'checkpoint/manifest.c',
  'checkpoint/user_state_file.c',
  'head/admission.c',
  'head/change.c',
  'head/changes.c',
  'head/crew.c',
  'head/ending.c',
  'head/export.c',
  'head/foundation.c',
  'head/founding.c',
  'head/haul.c',
  'head/head.c',
  'head/headline.c',
  'head/members.c',
  'head/records.c',
  'head/requests.c',
  'head/rollback.c',
  'head/saving.c',
  'head/status.c',
  'head/steps.c',
  'head/update.c',
  'head/watch.c',
  'job_dir.c',
  'journal.c',
  'lane.c',
  'main.c',
  'record_file.c',
  'shard/errand.c',
  'shard/intake.c',
  'shard/outlet.c',
  'shard/passes.c',
  'shard/peers.c',
  'shard/reach.c',
  'shard/shard.c',
  'shard/store.c',
  'tensorboard.c',
) + [events]

client = declare_dependency(
  link_with: static_library('client', 'client.c', 'monitor/metrics.c', dependencies: proto),
  dependencies: proto,
)
ctl = declare_dependency(link_with: static_library('ctl', 'ctl/view.c', dependencies: client), dependencies: client)
dsparamd_parts = declare_dependency(
  sources: [daemon_sources, files('beacon.c', 'control.c', 'exporter.c')],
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
