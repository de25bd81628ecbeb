add_library(ferry_cuda STATIC driver.c)
set_target_properties(ferry_cuda PROPERTIES C_VISIBILITY_PRESET hidden)
target_include_directories(ferry_cuda SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(ferry_cuda PRIVATE CUDA::cudart_static Threads::Threads)

# all-major has GPUs before Volta until CUDA 13, and those cannot take a table as arguments.
if(FERRY_CUDA_ARCH)
  set(architectures -arch=${FERRY_CUDA_ARCH})
elseif(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 13)
  set(architectures -arch=all-major)
else()
  set(architectures -gencode=arch=compute_70,code=sm_70 -gencode=arch=compute_80,code=sm_80
                    -gencode=arch=compute_90,code=sm_90 -gencode=arch=compute_90,code=compute_90)
endif()
set(ferry_nvcc_architectures ${architectures} PARENT_SCOPE)
cmake_path(GET CUDAToolkit_NVCC_EXECUTABLE PARENT_PATH beside_nvcc)
find_program(FERRY_BIN2C bin2c HINTS ${beside_nvcc} ${CUDAToolkit_BIN_DIR} REQUIRED)

# Compile the kernels in `source` for every major architecture, and add them to `target` as the
# array `name`, ready for cuModuleLoadData(). No host code comes of it, so nothing needs libstdc++.
# Further arguments go to nvcc.
function(ferry_embed_kernels target name source)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/${name})
  add_custom_command(OUTPUT ${stem}.c
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin ${ferry_nvcc_architectures} -std=c++17
            -Wno-deprecated-gpu-targets ${ARGN}
            -I${PROJECT_SOURCE_DIR} -MD -MF ${stem}.d -MT ${stem}.c
            -o ${stem}.fatbin ${CMAKE_CURRENT_SOURCE_DIR}/${source}
    COMMAND ${FERRY_BIN2C} --const --type longlong --name ${name} ${stem}.fatbin > ${stem}.c
    DEPENDS ${source}
    DEPFILE ${stem}.d
    COMMENT "Building CUDA kernels ${source}")
  target_sources(${target} PRIVATE ${stem}.c)
endfunction()
