#include "util/outcome.h"

#include <gesso/error.h>
#include <gesso/runtime/log_sinks.h>

#include <filesystem>
#include <iostream>
#include <mutex>
#include <utility>

#include "util/errors.h"
#include "util/signals.h"
#include "util/system.h"

namespace gesso {
namespace {

std::mutex exit_mutex;
std::function<void(const Outcome&)> exit_listener;

std::function<void(const std::exception&)> abort_listener;
std::terminate_handler usual_handler = nullptr;

void on_terminate() {
  try {
    if (std::current_exception()) std::rethrow_exception(std::current_exception());
  } catch (const std::exception& error) {
    if (const auto listener = std::exchange(abort_listener, nullptr)) listener(error);
  }
  usual_handler();
}

}  // namespace

BeforeAbort::BeforeAbort(std::function<void(const std::exception&)> last_word) {
  abort_listener = std::move(last_word);
  usual_handler = std::set_terminate(on_terminate);
}

BeforeAbort::~BeforeAbort() { std::set_terminate(usual_handler); }

Outcome outcome_of_exception() {
  try {
    throw;
  } catch (const Stopped& stopped) {
    return {.status = first_signal + stopped.signal};
  } catch (const Error& error) {
    return {refused, error.what()};
  } catch (const std::filesystem::filesystem_error& error) {
    return {refused, concat("Cannot use ", error.path1().string(), ": ", error.code().message(),
                            ". Check the path and its permissions.")};
  } catch (const std::exception& error) {
    return {failed, message_of(error)};
  }
}

void before_exit(std::function<void(const Outcome&)> listener) {
  const std::scoped_lock lock(exit_mutex);
  exit_listener = std::move(listener);
}

void exit_with(Outcome outcome, bool printed) {
  const std::scoped_lock lock(exit_mutex);
  outcome.message = without_secrets(outcome.message);
  log::status("");
  if (!printed && !outcome.message.empty()) log::error(outcome.message);
  if (exit_listener) exit_listener(outcome);
  std::cout.flush();
  std::_Exit(outcome.status);
}

}  // namespace gesso
