//! Builds each topic's handler from `[handler]`.

mod command;
pub mod http;
mod schema;

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use resurge::plan::{Plan, TopicPlan};
use resurge::settings::{self, Problem};
use resurge::{Config, ConfigError, Consumer, Failure, Handler, Raw, Secret};

use command::Child;
use http::Endpoint;
use schema::Schema;

/// The children that were started, which topics with the same command share.
#[derive(Default)]
pub struct Handlers {
    children: Vec<((Vec<Secret>, Duration), Child)>,
}

/// A handler setting that can't be used.
pub struct Fault {
    key: &'static str,
    pub message: String,
    pub help: &'static str,
}

impl Fault {
    fn new(key: &'static str, message: impl ToString, help: &'static str) -> Self {
        Self { key, message: message.to_string(), help }
    }

    /// Points at the topic's own table if the key is set there, and else at the common one.
    fn locate(self, plan: &Plan, topic: &TopicPlan) -> Problem {
        let is_set = |handler: &settings::Handler| match self.key {
            "url" => handler.url.is_some(),
            "command" => handler.command.is_some(),
            "headers" => handler.headers.is_some(),
            "content_type" => handler.content_type.is_some(),
            "ca_file" => handler.ca_file.is_some(),
            "cert_file" => handler.cert_file.is_some(),
            "key_file" => handler.key_file.is_some(),
            "batch" => handler.batch.is_some(),
            "schema" => handler.schema.is_some(),
            _ => false,
        };
        let is_own = plan.settings.topic.get(&*topic.name).is_some_and(|own| is_set(&own.handler));
        let table = if is_own { vec!["topic", &topic.name, "handler"] } else { vec!["handler"] };
        Problem::new(&table, self.key, self.message, self.help)
    }
}

/// Checks a topic's handler settings, if it has any, without starting or calling anything.
pub fn check(plan: &Plan, topic: &TopicPlan) -> Result<(), Problem> {
    prepare(topic).map(drop).map_err(|fault| fault.locate(plan, topic))
}

/// Finds out whether a topic's handler can be reached, and sends it nothing.
pub async fn reach(topic: &TopicPlan) -> Result<String, String> {
    if let Some(url) = &topic.handler.url {
        return http::reach(url, &topic.handler).await;
    }
    let Some(program) = topic.handler.command.iter().flatten().next().map(Secret::expose) else {
        return Ok("none is configured, as with a handler in Rust".to_owned());
    };
    let path = std::env::var_os("PATH").filter(|_| !program.contains('/')).unwrap_or_default();
    let mut candidates = std::env::split_paths(&path).map(|dir| dir.join(program));
    let found =
        candidates.find(|file| file.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0));
    found
        .map(|file| format!("{} can be run", file.display()))
        .ok_or(format!("{program} is no program here; check handler.command"))
}

fn prepare(topic: &TopicPlan) -> Result<(Option<Schema>, Option<Endpoint>), Fault> {
    if topic.batch > 1 && topic.handler.command.is_some() {
        let help = "write batch = 1: the child gets up to `concurrency` lines before it must answer any";
        return Err(Fault::new("batch", "a command handler takes one record a line", help));
    }
    let schema = topic.handler.schema.as_deref().map(Schema::read).transpose()?;
    Ok((schema, topic.handler.url.as_ref().map(|url| Endpoint::new(url, topic)).transpose()?))
}

impl Handlers {
    /// A consumer with each topic's handler started.
    pub fn consumer(&mut self, config: &Config) -> Result<Consumer, ConfigError> {
        let plan = config.plan()?;
        plan.topics.iter().try_fold(Consumer::from_config(config.clone()), |consumer, topic| {
            let handler = self.build(&plan, topic).map_err(|fault| config.explain(&fault.locate(&plan, topic)))?;
            Ok(consumer.topic_handler(&*topic.name, handler))
        })
    }

    fn build(&mut self, plan: &Plan, topic: &TopicPlan) -> Result<Handler, Fault> {
        let (schema, endpoint) = prepare(topic)?;
        if let Some(endpoint) = endpoint.map(Arc::new) {
            return Ok(match topic.batch {
                1 => Handler::decoding(checker(schema), move |record| endpoint.clone().call(record)),
                _ => Handler::batch_decoding(checker(schema), move |records| endpoint.clone().call_batch(records)),
            });
        }
        let help =
            r#"write url = "http://127.0.0.1:8080/orders" or command = ["python3", "handler.py"] under [handler]"#;
        let command = topic.handler.command.clone().ok_or_else(|| Fault::new("url", "a handler is required", help))?;
        let key = (command, topic.timeout);
        if !self.children.iter().any(|(started, _)| *started == key) {
            self.children.push((key.clone(), Child::start(&key.0, topic.timeout, &plan.secrets)?));
        }
        let caller = self.children.iter().find(|(started, _)| *started == key).expect("it was started").1.caller();
        Ok(Handler::decoding(checker(schema), move |record| caller.clone().call(record)).keeping_own_time())
    }

    /// Ends the children.
    pub async fn stop(self) {
        let stopping: Vec<_> = self.children.into_iter().map(|(_, child)| child.stop()).collect();
        for stopped in stopping {
            stopped.await.ok();
        }
    }
}

/// A decoder that only applies the schema, if there is one.
fn checker(schema: Option<Schema>) -> impl Fn(Option<&[u8]>) -> Result<Raw, Failure> {
    move |value| schema.as_ref().zip(value).map_or(Ok(()), |(schema, value)| schema.check(value)).map(|()| Raw)
}
