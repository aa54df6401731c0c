tl_library(plan
  SOURCES activations.cc mesh.cc pieces.cc plan_json.cc planner.cc program.cc schedule.cc snapshots.cc
          tensors.cc verify.cc
  PUBLIC tl_spec)
