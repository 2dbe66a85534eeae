#include "config/migration.h"

#include <doctest/doctest.h>

using namespace gesso;

TEST_CASE("settings pass through each later version's steps, and every change is told") {
  const std::vector<Migration> steps{{1, "data", "captions.keep", "captions.kept", "it was renamed"},
                                     {1, "train", "seed", "", "nothing is random"},
                                     {2, "data", "captions.kept", "front", "it counts from 1",
                                      [](const Json& value) { return Json(value.get<int>() + 1); }}};
  Json first = Json::parse(R"({"data": [{"path": "a"}, {"captions": {"keep": 2}}], "train": {"seed": 1}})");
  CHECK(migrate(first, steps, 3) ==
        std::vector<std::string>{
            "data.1.captions.keep = 2 of version 1 is now data.1.captions.kept = 2, because it was renamed.",
            "train.seed = 1 of version 1 is dropped, because nothing is random.",
            "data.1.captions.kept = 2 of version 2 is now data.1.front = 3, because it counts from 1."});
  CHECK(first == Json::parse(R"({"data": [{"path": "a"}, {"captions": {}, "front": 3}], "train": {}, "version": 3})"));

  for (const int version : {2, 3, 4}) {
    Json later{{"version", version}, {"train", {{"seed", 1}}}};
    CHECK(migrate(later, steps, 3).empty());
    CHECK(later == Json{{"version", std::max(version, 3)}, {"train", {{"seed", 1}}}});
  }
}
