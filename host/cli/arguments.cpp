#include "cli/arguments.h"

#include <CLI/CLI.hpp>
#include <gesso/error.h>
#include <gesso/version.h>

#include "util/json.h"
#include "util/text.h"

namespace gesso {
namespace {

class Parser {
 public:
  Parser() {
    app_.set_version_flag("--version",
                          "Gesso " GESSO_VERSION " (SDK " GESSO_SDK_VERSION ", LibTorch " GESSO_LIBTORCH_VERSION ")");
    app_.require_subcommand(0, 1);
    app_.fallthrough();
    app_.add_option("--plugin", plugins_, "Load this plugin, before all others")
        ->type_name("FILE")
        ->allow_extra_args(false);
    app_.add_option("--plugin-dir", plugin_folders_, "Look for plugins here too")
        ->type_name("DIR")
        ->allow_extra_args(false);

    CLI::App* init = command("init", "Write a short, commented gesso.toml");
    add_path(init, "DIR", result_.folder, "Where to write it");
    add_path(init, "--model", result_.model, "A diffusers folder, a single file or a hub id")->required();
    add_path(init, "--data", result_.data, "A folder of images, each with a .txt caption")->required();
    add_changes(init);

    add_json(run_command("dataset", "List the images that have a problem, such as no caption, or a duplicate"));
    add_caption();
    CLI::App* settings = command("settings", "Find a setting, also by another trainer's name for it");
    settings->add_option("WORD", result_.word, "Such as rank, network_dim or blocks_to_swap")->required();
    add_json(settings);
    CLI::App* plan = run_command("plan", "Show what a run would do: data, steps, rates, time, memory and disk");
    plan->add_option("--gpu", result_.gpu, "Plan for this card, such as rtx4090; list shows them")->type_name("NAME");
    add_json(plan);
    CLI::App* train = run_command("train", "Train, continuing from the newest good checkpoint");
    train->add_flag("--new", result_.fresh, "Start again in a numbered folder");
    add_path(train, "--from", result_.from, "Continue from this checkpoint");
    run_command("cache", "Only encode images and captions")
        ->add_flag("--prune", result_.prune, "First delete the entries that this config does not use");
    run_command("sweep", "Train each combination of some settings in a folder of its own")
        ->add_option("--vary", result_.varied, "A setting and its values; repeat it for several")
        ->type_name("KEY=A,B")
        ->allow_extra_args(false)
        ->required();
    add_sample();
    add_commands_on_runs();
    add_adapter_tools();
    add_json(command("plugins", "List the plugins, their options, and each family's wrap classes and exclusions"));
    CLI::App* import =
        command("import",
                "Convert a config or command of kohya, musubi-tuner, ai-toolkit, SimpleTuner, OneTrainer or diffusers");
    add_path(import, "FILE", result_.input, "Its config, or a saved command line, which is never run")->required();
    add_path(import, "-o,--out", result_.out, "The config to write; gesso.toml by default");
    add_json(import);
    add_device(command("doctor", "Check versions, devices and kernels, for a report that can go with a bug"));
    add_serve();
    CLI::App* check = command("check-plugin", "Run the conformance suite on each component of a plugin");
    add_path(check, "FILE", result_.input, "The plugin")->required();
    add_device(check);
  }

  std::map<std::string, std::vector<std::string>> flags() {
    std::map<std::string, std::vector<std::string>> found;
    for (const CLI::App* app : app_.get_subcommands({})) {
      std::vector<std::string>& own = found[app->get_name()] = {"--plugin", "--plugin-dir"};
      std::vector<const CLI::App*> parts = app->get_subcommands({});
      for (const CLI::App* action : parts) own.push_back(action->get_name());
      parts.push_back(app);
      for (const CLI::App* part : parts) {
        for (const CLI::Option* option : part->get_options()) {
          for (const std::string& name : option->get_lnames()) {
            if (std::ranges::count(own, "--" + name) == 0) own.push_back("--" + name);
          }
        }
      }
    }
    return found;
  }

  std::optional<Arguments> parse(int count, const char* const* words) && {
    try {
      app_.parse(count, words);
    } catch (const CLI::Success& answered) {
      app_.exit(answered);
      return std::nullopt;
    } catch (const CLI::ParseError& error) {
      const auto chosen = app_.get_subcommands();
      fail(error.what(), ". See `gesso ", chosen.empty() ? "" : chosen[0]->get_name() + " ", "--help`.");
    }
    if (app_.get_subcommands().empty()) fail("Name a command.\n", trim(app_.help()));
    result_.words.assign(words, words + count);
    result_.command = app_.get_subcommands()[0]->get_name();
    if (result_.config.empty() && result_.model.empty()) result_.config = "gesso.toml";
    result_.runs.assign(runs_.begin(), runs_.end());
    result_.plugins.assign(plugins_.begin(), plugins_.end());
    if (result_.command == "check-plugin") result_.plugins.insert(result_.plugins.begin(), result_.input);
    result_.plugin_folders.assign(plugin_folders_.begin(), plugin_folders_.end());
    add_images();
    // What is unset goes first, so that one command can unset a table and set a key in it.
    std::ranges::stable_partition(result_.changes, [](const auto& change) { return !change.value; });
    return std::move(result_);
  }

 private:
  CLI::App* command(const std::string& name, const std::string& help) {
    return app_.add_subcommand(name, help)->footer("--plugin FILE and --plugin-dir DIR work with every command.");
  }

  static CLI::Option* add_path(CLI::App* app, const std::string& name, fs::path& target, const std::string& help) {
    return app->add_option_function<std::string>(
                  name, [&target](const std::string& text) { target = text; }, help)
        ->type_name("PATH");
  }

  void add_json(CLI::App* app) { app->add_flag("--json", result_.json, "Print JSON"); }

  enum class Given : bool { as_toml, as_text };

  void add_key(CLI::App* app, const std::string& flag, const std::string& type, const std::string& key, Given given,
               const std::string& help) {
    const auto change = [this, flag, key, given](const std::string& text) {
      result_.changes.push_back({.origin = flag, .key = key, .value = given == Given::as_text ? to_text(text) : text});
    };
    app->add_option_function<std::string>(flag, change, help)->type_name(type);
  }

  void add_changes(CLI::App* app) {
    using Texts = std::vector<std::string>;
    const auto set = [this](const Texts& settings) {
      for (const std::string& setting : settings) {
        const size_t equals = setting.find('=');
        if (equals == std::string::npos) fail("--set ", setting, " has no value. Write it as --set train.steps=1000.");
        result_.changes.push_back({.origin = "--set",
                                   .key = std::string(trim(setting.substr(0, equals))),
                                   .value = setting.substr(equals + 1)});
      }
    };
    const auto unset = [this](const Texts& keys) {
      for (const std::string& key : keys) result_.changes.push_back({.origin = "--unset", .key = key});
    };
    app->add_option_function<Texts>("--set", set, "Change a setting, as in data.0.path=photos")
        ->type_name("KEY=VALUE")
        ->allow_extra_args(false);
    app->add_option_function<Texts>("--unset", unset, "Return a setting to its default")
        ->type_name("KEY")
        ->allow_extra_args(false);
    add_device(app);
  }

  void add_device(CLI::App* app) {
    add_key(app, "--device", "NAME", "train.device", Given::as_text, "auto, cpu, cuda or cuda:N");
  }

  void add_serve() {
    CLI::App* app = command("serve", "Set up, watch and compare runs in the browser");
    app->add_option("--port", result_.port, "7878 by default; 0 takes a free one")->check(CLI::Range(0, 65535));
    app->add_option("--root", result_.roots,
                    "A folder that the page may use; the first gets new runs. The working folder by default")
        ->type_name("DIR")
        ->allow_extra_args(false);
    app->add_option("--host", result_.host, "The address to listen on; loopback by default")->type_name("ADDRESS");
    app->add_option("--allow-host", result_.allowed_hosts, "A name under which a proxy shows the page")
        ->type_name("NAME")
        ->allow_extra_args(false);
  }

  CLI::App* run_command(const std::string& name, const std::string& help) {
    CLI::App* app = command(name, help);
    add_path(app, "CONFIG", result_.config, "gesso.toml by default");
    add_changes(app);
    add_key(app, "--nproc", "N", "distributed.nproc", Given::as_toml, "How many GPUs of this machine to use");
    return app;
  }

  void add_sample() {
    CLI::App* app = command("sample", "Draw one image");
    add_path(app, "--config", result_.config, "Take the model and the settings from this config")
        ->excludes(add_path(app, "--model", result_.model, "A diffusers folder, a single file or a hub id"));
    app->add_option("--prompt", result_.prompt, "What to draw")->required();
    add_path(app, "--out", result_.out, "The PNG file to write")->required();
    const auto add_files = [&](const char* flag, const char* type, std::vector<std::string>& files, const char* help) {
      app->add_option(flag, files, help)->type_name(type)->allow_extra_args(false);
    };
    add_files("--adapter", "FILE[:STRENGTH]", result_.adapters,
              "An adapter's file, from Gesso or another trainer; repeat it for several");
    app->add_option("--strength", result_.strength, "Scales the adapters, or without any the ControlNet; 1 by default");
    add_files("--embedding", "FILE", result_.embeddings, "A textual inversion, whose word the prompt may then use");
    add_path(app, "--controlnet", result_.side_network, "A ControlNet or a T2I-Adapter, for the control image");
    add_files("--image", "FILE", images_, "A reference, source or control image; repeat it for several references");
    add_path(app, "--mask", mask_, "For an inpainting model: white is painted anew");
    add_changes(app);
    add_key(app, "--negative", "TEXT", "sample.negative", Given::as_text,
            "What to steer away from, if the model takes that");
    add_key(app, "--seed", "N", "sample.seed", Given::as_toml, "0 by default");
    add_key(app, "--steps", "N", "sample.steps", Given::as_toml, "Sampler steps");
    add_key(app, "--guidance", "X", "sample.guidance", Given::as_toml,
            "CFG scale, or distilled guidance for a model that takes it");
    add_key(app, "--size", "WxH", "sample.size", Given::as_text, "In pixels");
    add_key(app, "--sampler", "NAME", "sample.sampler", Given::as_text, "The model folder's by default");
    add_key(app, "--max-tokens", "N", "model.max_tokens", Given::as_toml,
            "The length that the prompt is cut and padded to");
  }

  void add_caption() {
    CLI::App* app = command("caption", "Fill missing captions from a vision server, or replace text in all of them");
    add_path(app, "DIR", result_.folder, "A folder of images, or a config")->required();
    CLI::Option* endpoint =
        app->add_option("--endpoint", result_.endpoint, "An OpenAI-style server, such as http://localhost:11434/v1")
            ->type_name("URL");
    endpoint->needs(
        app->add_option("--model", result_.vision_model, "Its vision model")->type_name("NAME")->needs(endpoint));
    app->add_option("--prompt", result_.prompt, "What to ask about each image")->needs(endpoint);
    CLI::Option* replace =
        app->add_option("--replace", result_.replace, "Text to replace in every caption")->excludes(endpoint);
    replace->needs(app->add_option("--with", result_.replacement, "What takes its place")->needs(replace));
    app->add_flag("--undo", result_.undo, "Take back the last change to the captions")->excludes(endpoint, replace);
  }

  void add_dtype(CLI::App* app) {
    app->add_option("--dtype", result_.dtype, "The type of the written weights")
        ->check(CLI::IsMember({"fp32", "fp16", "bf16"}));
  }

  void add_commands_on_runs() {
    const auto on_run = [this](const char* name, const char* help) {
      CLI::App* app = command(name, help);
      app->add_option("RUN", runs_, "A run's folder")
          ->type_name("PATH")
          ->expected(1)
          ->allow_extra_args(false)
          ->required();
      return app;
    };
    CLI::App* grid = on_run("grid", "Draw a labelled sheet of the base model and each of a run's exports");
    add_path(grid, "--out", result_.out, "The PNG file to write")->required();
    grid->add_option("--strengths", result_.strengths, "The adapter's strengths, such as 0.6,1; 1 by default")
        ->delimiter(',')
        ->allow_extra_args(false);
    grid->add_option("--prompt", result_.prompts, "In place of the run's prompts; repeat it for several")
        ->allow_extra_args(false);
    add_changes(grid);

    CLI::App* compare = command("compare", "Show the settings in which runs differ, beside losses, time and memory");
    compare->add_option("RUN", runs_, "The runs' folders")->type_name("PATH")->required();
    add_json(compare);

    CLI::App* exporting = on_run("export", "Write a run's exports from one of its checkpoints");
    exporting->add_option("--step", result_.step, "The checkpoint's step; the newest by default");
    add_dtype(exporting);
    add_changes(exporting);
  }

  void add_adapter_tools() {
    CLI::App* app = command("adapter", "Inspect, convert, resize, merge or bake adapter files, other trainers' too");
    app->require_subcommand(1);
    const auto action = [&](const std::string& name, const char* help, bool takes_several) {
      CLI::App* own = app->add_subcommand(name, help)->callback([this, name] { result_.action = name; });
      CLI::Option* files = own->add_option("FILE", result_.adapters, "An adapter's file")->required();
      takes_several ? files->type_name("FILE[:WEIGHT]") : files->expected(1)->allow_extra_args(false);
      if (name != "info") add_path(own, "--out", result_.out, "What to write")->required();
      return own;
    };
    const auto add_rank = [this](CLI::App* own, const char* help) {
      return own->add_option("--rank", result_.rank, help)->check(CLI::Range(1, 65536));
    };
    add_json(action("info", "Show its kind, family, ranks, layers, trigger and training metadata", false));
    CLI::App* convert = action("convert", "Write it in another form", false);
    convert->add_option("--to", result_.form, "The form to write")
        ->check(CLI::IsMember({"kohya", "diffusers"}))
        ->required();
    CLI::App* resize = action("resize", "Lower its rank by SVD", false);
    add_rank(resize, "The highest rank of a layer")->required();
    CLI::App* merge = action("merge", "Add adapters up exactly, by joining their ranks", true);
    add_rank(merge, "Resize the result to this rank");
    for (CLI::App* own : {convert, resize, merge}) add_dtype(own);
    for (CLI::App* own : {convert, merge})
      add_path(own, "--model", result_.model, "The model that it is for, where the file cannot tell");
    CLI::App* bake = action("bake", "Add adapters to a model's weights", true);
    add_path(bake, "--model", result_.model, "A diffusers folder, a single file or a hub id")->required();
  }

  /// They are from the working folder, and not from the config's.
  void add_images() {
    for (std::string& image : images_) image = resolve(fs::current_path(), image);
    if (!images_.empty()) result_.changes.push_back({"--image", "sample.images", to_text(images_)});
    if (!mask_.empty())
      result_.changes.push_back({"--mask", "sample.mask", to_text(resolve(fs::current_path(), mask_).string())});
  }

  CLI::App app_{"Gesso fine-tunes text-to-image diffusion models.", "gesso"};
  Arguments result_;
  std::vector<std::string> plugins_, plugin_folders_, images_, runs_;
  fs::path mask_;
};

}  // namespace

std::optional<Arguments> parse_arguments(int count, const char* const* words) { return Parser().parse(count, words); }

std::map<std::string, std::vector<std::string>> flags_by_command() { return Parser().flags(); }

std::string Arguments::device() const {
  const auto change = std::ranges::find(changes, "train.device", &Change::key);
  return change == changes.end() ? "auto" : Json::parse(*change->value).get<std::string>();
}

}  // namespace gesso
