# Every file that includes LibTorch shares one precompiled header, so all of them need the same compiler flags.
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/precompiled.cpp" CONTENT "")
add_library(gesso_precompiled OBJECT "${PROJECT_BINARY_DIR}/precompiled.cpp")
target_link_libraries(gesso_precompiled PRIVATE Gesso::torch)
target_precompile_headers(gesso_precompiled PRIVATE <ATen/ATen.h> <filesystem> <nlohmann/json.hpp>)
