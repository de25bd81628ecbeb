add_library(ferry_cuda STATIC driver.c)
set_target_properties(ferry_cuda PROPERTIES C_VISIBILITY_PRESET hidden)
target_include_directories(ferry_cuda SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(ferry_cuda PRIVATE CUDA::cudart_static Threads::Threads)

# Compile the kernels in `source` for every major architecture, and add them to `target` as the
# array `name`, ready for cuModuleLoadData(). No host code comes of it, so nothing needs libstdc++.
# Further arguments go to nvcc.
function(ferry_embed_kernels target name source)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/${name})
  add_custom_command(OUTPUT ${stem}.c
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin -arch=${FERRY_CUDA_ARCH} -std=c++17
            -Wno-deprecated-gpu-targets ${ARGN}
            -I${PROJECT_SOURCE_DIR} -MD -MF ${stem}.d -MT ${stem}.c
            -o ${stem}.fatbin ${CMAKE_CURRENT_SOURCE_DIR}/${source}
    COMMAND ${CUDAToolkit_BIN_DIR}/bin2c --const --type longlong --name ${name} ${stem}.fatbin
            > ${stem}.c
    DEPENDS ${source}
    DEPFILE ${stem}.d
    COMMENT "Building CUDA kernels ${source}")
  target_sources(${target} PRIVATE ${stem}.c)
endfunction()
