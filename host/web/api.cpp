#include "web/api.h"

#include "config/other_names.h"
#include "files/atomic_write.h"
#include "files/text_file.h"
#include "report/comparison.h"
#include "util/embedded.h"
#include "web/bin.h"
#include "web/jobs.h"
#include "web/run_files.h"
#include "web/run_view.h"

namespace gesso::web {
namespace {

Reply json(const Json& value, int status = 200) { return {.status = status, .body = to_text(value)}; }

Reply page_file(const Request& request) {
  const std::map<std::string, std::string> types{
      {".html", "text/html"}, {".css", "text/css"}, {".js", "text/javascript"}, {".svg", "image/svg+xml"}};
  const fs::path name = request.path == "/" ? "web/index.html" : "web" + request.path;
  const auto contents = embedded_file(name.string());
  if (!contents || request.method != "GET") throw Refusal(404, "There is nothing at that address.");
  return {.type = types.at(name.extension()) + "; charset=utf-8", .body = std::string(*contents)};
}

class Call {
 public:
  Call(const Request& request, const Roots& roots, const Form& form, Runs& runs)
      : request_(request), roots_(roots), form_(form), runs_(runs) {}

  Reply answer() const {
    const std::string route = request_.method + " " + request_.path;
    if (request_.path.starts_with("/api/run/")) return about_run(route);
    if (route == "GET /api/schema")
      return json({{"tables", form_.schema()}, {"other_names", other_names_json()}, {"root", roots_.first().string()}});
    if (route == "GET /api/files") return json(roots_.list(query("path")));
    if (route == "GET /api/thumbnail") return {.type = "image/png", .body = thumbnail(plain_file(query("path")))};
    if (route == "POST /api/upload")
      return json({{"path", roots_.upload(query("dataset"), query("name"), request_.body).string()}});
    if (route == "POST /api/import") return import_config();
    if (route == "POST /api/plan") return json(form_.plan(settings()));
    if (route == "POST /api/suggest") return json({{"values", form_.suggest(settings())}});
    if (route == "POST /api/dataset") return json(form_.dataset(settings()));
    for (const std::string action : {"edit", "replace", "undo"}) {
      if (route == "POST /api/captions/" + action) return json(form_.change_captions(action, body()));
    }
    if (route == "POST /api/config") return save_config();
    if (route == "GET /api/runs") return json({{"runs", runs_.list()}});
    if (route == "POST /api/runs") return add_run();
    if (route == "GET /api/run") return json(run_details(roots_, run()));
    if (route == "POST /api/compare") return compare();
    if (route == "GET /api/bin") return json({{"runs", list_bin(roots_)}});
    if (route == "POST /api/bin/restore") return json(run_summary(runs_.restore(query("run"))));
    return page_file(request_);
  }

 private:
  Reply about_run(const std::string& route) const {
    if (route == "GET /api/run/file") return run_file();
    if (route == "GET /api/run/settings") return json({{"settings", form_.clone(run())}});
    if (route == "GET /api/run/adapter") return json(runs_.adapter_info(adapter_file(roots_, run(), query("name"))));
    if (route == "POST /api/run/remove") return json({{"path", runs_.remove(run()).string()}});
    if (route == "POST /api/run/extend") {
      runs_.extend(run(), body());
      return json(run_summary(run()));
    }
    if (route == "POST /api/run/cancel") {
      runs_.cancel_job(run(), query("job"));
      return json(RunJob(roots_, run(), query("job")).status());
    }
    for (const std::string kind : job_kinds) {
      if (route != "POST /api/run/" + kind) continue;
      runs_.add_job(run(), kind, body());
      return json(RunJob(roots_, run(), kind).status());
    }
    for (const std::string what : {"resume", "stop", "save", "sample"}) {
      if (route != "POST /api/run/" + what) continue;
      runs_.ask(run(), what);
      return json(run_summary(run()));
    }
    return page_file(request_);
  }

  std::string query(const std::string& name) const {
    return request_.query.contains(name) ? request_.query.at(name) : "";
  }
  fs::path run() const { return runs_.folder_of(query("run")); }
  Json body() const {
    Json value = parse_json(request_.body, "The request", {.non_finite = NonFinite::invalid});
    if (!value.is_object()) fail("The request should be a JSON object.");
    return value;
  }
  Form::Checked settings() const { return form_.check(body()); }

  fs::path plain_file(const std::string& path) const {
    fs::path file = roots_.confined(path);
    if (!fs::is_regular_file(file)) throw Refusal(404, path + " is not a file.");
    return file;
  }

  /// From a file under the roots, or else from the body.
  Reply import_config() const {
    if (!query("path").empty())
      return json(form_.import(read_text(plain_file(query("path"))), plain_file(query("path"))));
    const fs::path name = query("name").empty() ? "config" : fs::path(query("name")).filename();
    return json(form_.import(decode_text(request_.body, name), roots_.confined(name)));
  }

  Reply save_config() const {
    const Form::Checked checked = settings();
    const fs::path file = unused_file(roots_.first() / checked.folder.filename(), ".toml");
    write_file(file, checked.toml);
    return json({{"path", file.string()}});
  }

  Reply add_run() const {
    const Form::Checked checked = settings();
    if (const Json plan = form_.plan(checked); plan.contains("error")) return json(plan, 422);
    runs_.add(checked.folder, checked.toml);
    return json(run_summary(checked.folder));
  }

  Reply compare() const {
    const Json paths = body()["runs"];
    if (!paths.is_array() || paths.empty() || !std::ranges::all_of(paths, &Json::is_string))
      fail("runs should be a list of runs' folders.");
    std::vector<fs::path> folders;
    for (const Json& path : paths) folders.push_back(runs_.folder_of(path));
    return json(compare_runs(folders));
  }

  Reply run_file() const {
    const fs::path file = result_file(roots_, run(), query("name"));
    return {.type = file.extension() == ".png" ? "image/png" : "application/octet-stream", .file = file};
  }

  const Request& request_;
  const Roots& roots_;
  const Form& form_;
  Runs& runs_;
};

}  // namespace

Reply answer(const Request& request, const Roots& roots, const Form& form, Runs& runs) {
  return Call(request, roots, form, runs).answer();
}

}  // namespace gesso::web
