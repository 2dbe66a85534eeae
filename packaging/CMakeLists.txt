include(CMakePackageConfigHelpers)

add_executable(gesso-describe describe.cpp)
target_link_libraries(gesso-describe PRIVATE gesso_host)
gesso_use_torch(gesso-describe)
add_custom_command(OUTPUT gesso.bash COMMAND gesso-describe completion gesso.bash DEPENDS gesso-describe ${GESSO_BUNDLED_PLUGINS})
add_custom_target(completion ALL DEPENDS gesso.bash)

configure_file(find-torch.sh.in gesso-find-torch @ONLY)
write_basic_package_version_file(GessoConfigVersion.cmake VERSION ${GESSO_SDK_VERSION} COMPATIBILITY SameMajorVersion)

set(here "${CMAKE_CURRENT_BINARY_DIR}")
set(top "${PROJECT_SOURCE_DIR}")
install(PROGRAMS launcher.sh DESTINATION bin RENAME gesso)
install(PROGRAMS demo.sh DESTINATION bin RENAME gesso-demo)
install(PROGRAMS "${here}/gesso-find-torch" DESTINATION libexec)
install(FILES GessoConfig.cmake "${here}/GessoConfigVersion.cmake"
  "${top}/cmake/Cuda.cmake" "${top}/cmake/LibTorch.cmake" "${top}/cmake/Plugin.cmake" DESTINATION lib/cmake/Gesso)
install(FILES "${here}/gesso.bash" DESTINATION share/bash-completion/completions RENAME gesso)
install(DIRECTORY "${top}/demo/model" "${top}/demo/neon" DESTINATION share/gesso/demo)
install(FILES "${top}/demo/gesso.toml" DESTINATION share/gesso/demo)
install(DIRECTORY "${top}/docs" "${top}/examples" DESTINATION share/gesso PATTERN build EXCLUDE)
install(FILES "${top}/README.md" DESTINATION share/gesso)
# Where the launcher looks for LibTorch before it asks Python. A package leaves it out.
file(CONFIGURE OUTPUT torch-folder CONTENT "${GESSO_TORCH}\n")
install(FILES "${here}/torch-folder" DESTINATION lib/gesso)
