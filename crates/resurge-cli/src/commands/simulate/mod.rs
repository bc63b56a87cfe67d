//! `resurge simulate` and `resurge playground`.

mod page;
pub mod playground;
mod print;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;
use resurge::{Config, ConfigError, TomlFile};
use resurge_sim::scenario::{BUILT_IN, Consumer, Film, Scenario};
use serde::Serialize;

use crate::display;
use crate::options::{FileOption, Overrides};

#[derive(clap::Args)]
#[command(after_help = "With --config FILE, that file's policy takes the place of the scenario's own.")]
pub struct Arguments {
    /// A built-in scenario's name, or a TOML file
    #[arg(required_unless_present = "list", value_name = "NAME|FILE")]
    scenario: Option<String>,
    /// List the built-in scenarios
    #[arg(long, conflicts_with_all = ["scenario", "html", "source"])]
    list: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write one self-contained page that plays it
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print a built-in scenario's file, to start your own from
    #[arg(long, conflicts_with_all = ["json", "html", "seed"])]
    source: bool,
    /// Use this seed instead of the scenario's
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

/// A scenario, and the file that its errors point at.
#[derive(Clone)]
struct Loaded {
    name: String,
    file: TomlFile,
    scenario: Scenario,
}

#[derive(Serialize)]
struct Listed<'a> {
    name: &'a str,
    title: &'a str,
    summary: &'a str,
}

const NO_SUCH: &str = "name a file, or a scenario that `resurge simulate --list` shows";

fn built_in(name: &str) -> Option<(&'static str, &'static str)> {
    BUILT_IN.iter().copied().find(|(own, _)| own.eq_ignore_ascii_case(name))
}

impl Loaded {
    fn new(name_or_path: &str) -> Result<Self, ConfigError> {
        let (name, file) = match built_in(name_or_path) {
            Some((name, text)) => (name.to_owned(), TomlFile::new(name, text)),
            None => (name_or_path.to_owned(), TomlFile::open(Path::new(name_or_path), NO_SUCH)?),
        };
        let scenario: Scenario = file.read()?;
        scenario.check().map_err(|problem| file.explain(&problem))?;
        Ok(Self { name, file, scenario })
    }

    fn all_built_in() -> Result<Vec<Self>, ConfigError> {
        BUILT_IN.iter().map(|(name, _)| Self::new(name)).collect()
    }

    fn listed(&self) -> Listed<'_> {
        Listed { name: &self.name, title: &self.scenario.title, summary: &self.scenario.summary }
    }

    /// Puts the user's own policy in the place of the last that runs on the engine, or beside a lone model.
    fn rehearse(&mut self, file: &FileOption) -> Result<(), ConfigError> {
        let Some(path) = file.named() else { return Ok(()) };
        let variables = Overrides::of_variables().unwrap_or_else(|error| error.exit());
        let mut config = variables.on_top_of(Config::from_file_for_policy(path)?);
        self.scenario.complete(&mut config.settings);
        config.plan()?;
        let title = path.file_name().unwrap_or_default().display().to_string();
        let (own, all) =
            (Consumer { title, config: config.policy_toml(), ..Consumer::default() }, &mut self.scenario.consumer);
        let place = all.iter().rposition(|consumer| consumer.model.is_none()).unwrap_or(1);
        all.splice(place..all.len().min(place + 1), [own]);
        self.silence();
        Ok(())
    }

    /// The narration is true only of the scenario as it was written.
    fn silence(&mut self) {
        (self.scenario.step, self.scenario.takeaway) = Default::default();
    }

    fn play(&self) -> Result<Film, ConfigError> {
        let plan = |consumer: &Consumer| {
            let name = format!("the config of {:?}", consumer.title);
            let mut config = Config::from_toml(TomlFile::new(name, &consumer.config))?;
            self.scenario.complete(&mut config.settings);
            config.plan()
        };
        let plans =
            self.scenario.consumer.iter().filter(|it| it.model.is_none()).map(plan).collect::<Result<Vec<_>, _>>()?;
        self.scenario.play(plans).map_err(|problem| self.file.explain(&problem))
    }
}

pub fn run(file: &FileOption, arguments: Arguments) -> anyhow::Result<()> {
    let Some(name) = &arguments.scenario else { return list(arguments.json) };
    if arguments.source {
        let (_, text) =
            built_in(name).ok_or_else(|| ConfigError::plain(&format!("{name:?} is not built in"), "see --list"))?;
        return Ok(std::io::stdout().write_all(text.as_bytes())?);
    }
    let mut loaded = Loaded::new(name)?;
    loaded.rehearse(file)?;
    loaded.scenario.seed = arguments.seed.unwrap_or(loaded.scenario.seed);
    let film = loaded.play()?;
    if let Some(path) = &arguments.html {
        let is_toml = path.extension().is_some_and(|it| it.eq_ignore_ascii_case("toml"));
        anyhow::ensure!(!is_toml, "--html would overwrite {}; name the page, such as page.html", path.display());
        std::fs::write(path, page::assemble(Some(&film))?)
            .with_context(|| format!("can't write {}", path.display()))?;
        tracing::info!("wrote {}", path.display());
    }
    let mut out = display::stdout();
    match (arguments.json, &arguments.html) {
        (true, _) => display::json(&film),
        (false, None) => Ok(print::film(&mut out, &film).and_then(|()| out.flush())?),
        (false, Some(_)) => Ok(()),
    }
}

fn list(json: bool) -> anyhow::Result<()> {
    let (all, mut out) = (Loaded::all_built_in()?, display::stdout());
    if json {
        return display::json(&Vec::from_iter(all.iter().map(Loaded::listed)));
    }
    display::table(&mut out, ["NAME", "SHOWS"], all.into_iter().map(|it| [it.name, it.scenario.title]))?;
    Ok(out.flush()?)
}
