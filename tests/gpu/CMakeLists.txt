# The two plugins with kernels are linked again, from the same objects but for their kernels: once for the mock GPU, and
# once with their device code on emulated warps in place of their CPU code.
function(relink_plugin plugin variant left_out)
  set(name ${plugin}_on_${variant})
  add_library(${name} MODULE ${ARGN} "$<FILTER:$<TARGET_OBJECTS:${plugin}>,EXCLUDE,${left_out}>")
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}/plugins")
  target_link_libraries(${name} PRIVATE Gesso::core Gesso::parts Gesso::torch Torch::cuda)
  set_target_properties(${name} PROPERTIES PREFIX "" OUTPUT_NAME ${plugin}
    LIBRARY_OUTPUT_DIRECTORY "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/mocks/${variant}-plugins")
  add_dependencies(${name} ${plugin})
endfunction()

find_package(Boost 1.74 CONFIG REQUIRED COMPONENTS context)
add_library(warps OBJECT warps/warps.cpp)
target_link_libraries(warps PUBLIC Boost::context)
relink_plugin(compile warps "_cpu.cpp" warps/row_kernels.cpp warps/tile_kernels.cpp)
relink_plugin(optimizers warps launch_cpu warps/step_kernels.cpp)
foreach(name IN ITEMS compile_on_warps optimizers_on_warps)
  target_include_directories(${name} BEFORE PRIVATE warps)
  target_link_libraries(${name} PRIVATE warps)
  target_compile_options(${name} PRIVATE -O1 -g1 -fsanitize=address,alignment -fno-sanitize-recover=all -Wno-unknown-pragmas)
  target_link_options(${name} PRIVATE -fsanitize=address,alignment)
endforeach()
execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-file-name=libasan.so
  OUTPUT_VARIABLE sanitizer OUTPUT_STRIP_TRAILING_WHITESPACE)
file(CONFIGURE OUTPUT "${CMAKE_CURRENT_BINARY_DIR}/sanitizer.txt" CONTENT "${sanitizer}")

# The mock has the functions of CUDA 13.
if(NOT GESSO_CUDA_KERNELS OR NOT LibTorch_CUDA_MAJOR EQUAL 13)
  return()
endif()
add_library(mock_gpu_basics OBJECT
  mock/device.cpp mock/libraries.cpp mock/memory.cpp mock/nccl.cpp mock/settings.cpp mock/streams.cpp)
target_include_directories(mock_gpu_basics SYSTEM PRIVATE ${GESSO_CUDA_INCLUDES})
target_link_libraries(mock_gpu_basics PRIVATE gesso_headers nlohmann_json::nlohmann_json)

add_library(mock_gpu SHARED mock/costs.cpp mock/cuda_only_ops.cpp mock/values.cpp)
target_link_libraries(mock_gpu PUBLIC gesso_headers PRIVATE mock_gpu_basics Torch::cuda)
gesso_use_torch(mock_gpu)
set_target_properties(mock_gpu PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/mocks/gpu")
add_custom_command(TARGET mock_gpu POST_BUILD
  COMMAND "${CMAKE_COMMAND}" -E create_symlink libcuda.so.1 "$<TARGET_FILE_DIR:mock_gpu>/libnvidia-ml.so.1")

# These call the mock in place of a runtime of their own. Their device code is never loaded, so it is not assembled.
function(relink_for_mock plugin)
  add_library(${plugin}_launcher OBJECT ${ARGN})
  target_include_directories(${plugin}_launcher PRIVATE "${PROJECT_SOURCE_DIR}/plugins")
  target_link_libraries(${plugin}_launcher PRIVATE gesso_headers)
  set_target_properties(${plugin}_launcher PROPERTIES POSITION_INDEPENDENT_CODE ON CUDA_ARCHITECTURES 75-virtual)
  relink_plugin(${plugin} mock "^$")
  target_link_libraries(${plugin}_on_mock PRIVATE ${plugin}_launcher mock_gpu)
  set_target_properties(${plugin}_on_mock PROPERTIES CUDA_RUNTIME_LIBRARY None LINKER_LANGUAGE CXX)
endfunction()
relink_for_mock(compile mock/row_kernels.cu mock/tile_kernels.cu)
relink_for_mock(optimizers mock/step_kernels.cu)
