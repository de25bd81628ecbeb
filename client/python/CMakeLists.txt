# The Python package: staged in python/ of the build folder, and installed as the component `python`.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

set(package ${PROJECT_BINARY_DIR}/python/tensorferry)
file(GLOB sources CONFIGURE_DEPENDS native/*.c)
add_library(python MODULE ${sources})
target_compile_definitions(python PRIVATE Py_LIMITED_API=0x030A0000 PY_SSIZE_T_CLEAN)
target_link_libraries(python PRIVATE tensorferry Python::Module Threads::Threads)
set_target_properties(python PROPERTIES
                      PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so C_VISIBILITY_PRESET hidden
                      LIBRARY_OUTPUT_DIRECTORY ${package}
                      BUILD_RPATH_USE_ORIGIN ON INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR}")
add_dependencies(python ferryd ferry)

file(MAKE_DIRECTORY ${package})
file(CREATE_LINK ../../bin ${package}/bin SYMBOLIC)
file(GLOB modules CONFIGURE_DEPENDS tensorferry/*.py tensorferry/*.pyi tensorferry/py.typed
     tensorferry/params)
foreach(module ${modules})
  cmake_path(GET module FILENAME name)
  file(CREATE_LINK ${module} ${package}/${name} SYMBOLIC)
endforeach()

# A wheel holds no links, so each library goes in under the one name that the loader asks for.
set(component COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS python LIBRARY DESTINATION tensorferry ${component})
install(TARGETS ferryd ferry RUNTIME DESTINATION tensorferry/bin ${component})
install(PROGRAMS $<TARGET_FILE:tensorferry> DESTINATION tensorferry/${CMAKE_INSTALL_LIBDIR}
        RENAME $<TARGET_SONAME_FILE_NAME:tensorferry> ${component})

# ferryd loads libfabric at run time, so auditwheel would not see that it is needed.
option(FERRY_BUNDLE_LIBFABRIC "Put this machine's libfabric into the Python package" OFF)
if(FERRY_BUNDLE_LIBFABRIC)
  pkg_get_variable(fabric_folder libfabric libdir)
  file(REAL_PATH ${fabric_folder}/libfabric.so.1 fabric_library)
  install(PROGRAMS ${fabric_library} DESTINATION tensorferry/${CMAKE_INSTALL_LIBDIR}
          RENAME libfabric.so.1 ${component})
endif()
