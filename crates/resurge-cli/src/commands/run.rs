//! `resurge run`.

use resurge::Consumer;

use crate::handlers::Handlers;
use crate::options::{FileOption, Overrides};

#[derive(clap::Args)]
pub struct Arguments {
    /// Take no new records, and end when none waits
    #[arg(long)]
    drain: bool,
    #[command(flatten)]
    overrides: Overrides,
}

pub async fn run(file: &FileOption, Arguments { drain, overrides }: Arguments) -> anyhow::Result<()> {
    let mut config = overrides.load(file)?;
    config.settings.drain = drain;
    let plan = config.plan()?;
    let mut handlers = Handlers::default();
    let mut consumer = Consumer::from_config(config.clone());
    for topic in &plan.topics {
        let handler = handlers.start(&plan, topic).map_err(|problem| config.explain(&problem))?;
        consumer = consumer.topic_handler(&*topic.name, handler);
    }
    if let Some(address) = plan.settings.admin.listen {
        crate::admin::serve(address, consumer.handle()).await?;
    }
    let result = consumer.run().await;
    handlers.stop().await;
    result?;
    tracing::info!("stopped");
    Ok(())
}
