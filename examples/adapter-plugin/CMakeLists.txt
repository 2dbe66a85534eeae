cmake_minimum_required(VERSION 3.22)
project(IA3 LANGUAGES CXX)

find_package(Gesso 1.1 REQUIRED)
gesso_add_plugin(ia3 SOURCES ia3.cpp)
