//! `resurge playground`: the page, and a scenario played again whenever it is changed there.

use std::io::Write;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse};
use axum::routing::{get, post};
use resurge_sim::scenario::{Consumer, Fault};
use serde::Deserialize;

use super::{Loaded, page};
use crate::options::FileOption;
use crate::web::Site;

const REQUEST_BYTES_MAX: usize = 256 * 1024;

#[derive(clap::Args)]
#[command(after_help = "With --config FILE, that file's policy takes the place of each scenario's own.")]
pub struct Arguments {
    /// Scenario files to offer, before the built-in ones
    #[arg(value_name = "FILE")]
    scenarios: Vec<String>,
    /// Where to serve it
    #[arg(long, default_value = "127.0.0.1:9466", value_name = "IP:PORT")]
    bind: SocketAddr,
}

struct Playground {
    scenarios: Vec<Loaded>,
    /// One scenario is played at a time, which bounds the memory and the cores that requests can take.
    turn: Mutex<()>,
}

/// A scenario, and what the page has changed in it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    scenario: String,
    /// For each place, a configuration for the engine; `None` keeps what the scenario has there.
    #[serde(default)]
    configs: Vec<Option<String>>,
    #[serde(default)]
    faults: Vec<Fault>,
}

impl Playground {
    fn play(&self, body: &[u8]) -> anyhow::Result<Vec<u8>> {
        let request: Request = serde_json::from_slice(body)?;
        let found = self.scenarios.iter().find(|it| it.name == request.scenario).cloned();
        let mut loaded =
            found.ok_or_else(|| anyhow::anyhow!("there is no scenario {:?}; choose one above", request.scenario))?;
        if !(request.configs.is_empty() && request.faults.is_empty()) {
            loaded.silence();
        }
        let consumers = &mut loaded.scenario.consumer;
        for (place, config) in request.configs.into_iter().enumerate().filter_map(|(place, it)| Some((place, it?))) {
            let edited = Consumer { title: format!("Your policy {}", place + 1), config, ..Consumer::default() };
            consumers.splice(place.min(consumers.len())..consumers.len().min(place + 1), [edited]);
        }
        loaded.scenario.fault.extend(request.faults);
        // A policy may run over, and a fault may then be put there.
        loaded.scenario.length = loaded.scenario.fault.iter().map(|it| it.at).fold(loaded.scenario.length, Ord::max);
        let _turn = crate::sync::lock(&self.turn);
        Ok(serde_json::to_vec(&loaded.play()?)?)
    }
}

fn json(body: Vec<u8>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json")], body)
}

async fn play(State(playground): State<Arc<Playground>>, body: Bytes) -> impl IntoResponse {
    let played = tokio::task::spawn_blocking(move || playground.play(&body)).await;
    let played = played.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    played.map(json).map_err(|error| (StatusCode::UNPROCESSABLE_ENTITY, error.to_string()))
}

pub async fn run(file: &FileOption, arguments: Arguments) -> anyhow::Result<()> {
    let mut scenarios = arguments.scenarios.iter().map(|path| Loaded::new(path)).collect::<Result<Vec<_>, _>>()?;
    scenarios.extend(Loaded::all_built_in()?);
    scenarios.iter_mut().try_for_each(|loaded| loaded.rehearse(file))?;
    let (page, listed) =
        (page::assemble(None)?, serde_json::to_vec(&Vec::from_iter(scenarios.iter().map(Loaded::listed)))?);
    let routes = Router::new()
        .route("/", get(|| async { Html(page) }))
        .route("/scenarios", get(|| async { json(listed) }))
        .route("/play", post(play))
        .layer(DefaultBodyLimit::max(REQUEST_BYTES_MAX));
    let site = Site::bind(arguments.bind).await?;
    writeln!(std::io::stdout(), "The playground is at {}/", site.url()?)?;
    site.serve(routes.with_state(Arc::new(Playground { scenarios, turn: Mutex::default() }))).await
}
