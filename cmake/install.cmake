# What `cmake --install` lays out. No file holds the prefix, so the tree can be moved.
# bin/, lib/ and share/ are fixed names: the programs find each other, the GPU library and the Python package by them.

set(installed_targets tlcoord tlworker tlrank tlkeeper)
if(TL_HAS_CUDA)
  list(APPEND installed_targets tlcoord_cuda)
endif()
# A library outside the system's folders, such as CUDA's, is found where the build found it.
set_target_properties(${installed_targets} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS ${installed_targets} RUNTIME DESTINATION bin LIBRARY DESTINATION lib)

install(FILES deploy/systemd/tlcoord.service deploy/systemd/tlworker.service DESTINATION lib/systemd/system)
install(FILES deploy/systemd/sysusers.conf DESTINATION lib/sysusers.d RENAME tlcoord.conf)
install(FILES deploy/systemd/tmpfiles.conf DESTINATION lib/tmpfiles.d RENAME tlcoord.conf)

install(DIRECTORY python DESTINATION share/tlcoord PATTERN __pycache__ EXCLUDE)
install(PROGRAMS deploy/setup-python deploy/manage-node DESTINATION share/tlcoord)

install(FILES include/tlcoord/backend.h DESTINATION include/tlcoord)

install(FILES deploy/completion/tlcoord.bash DESTINATION share/bash-completion/completions RENAME tlcoord)
install(FILES deploy/completion/_tlcoord DESTINATION share/zsh/site-functions)

# By name, since a checkout's examples/ also collects its user's data and runs.
set(examples collectives.yaml command.yaml evaluate.yaml fine-tune.yaml generate.yaml plan-70b.yaml
  quickstart.yaml shakespeare.yaml tcp_backend.c)
list(TRANSFORM examples PREPEND examples/)
install(FILES ${examples} DESTINATION share/tlcoord/examples)
install(DIRECTORY deploy/container deploy/kubernetes deploy/slurm deploy/systemd DESTINATION share/tlcoord/deploy)

# Slim systems drop share/doc, so it only links to what is needed to run.
install(FILES README.md DESTINATION share/doc/tlcoord)
install(DIRECTORY docs DESTINATION share/doc/tlcoord)
if(NOT SKBUILD)  # a wheel cannot hold links
  foreach(folder deploy examples)
    install(CODE "file(CREATE_LINK ../../tlcoord/${folder}
                       \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/share/doc/tlcoord/${folder}\" SYMBOLIC)")
  endforeach()
endif()
