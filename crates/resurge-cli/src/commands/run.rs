//! `resurge run`.

use crate::handlers::Handlers;
use crate::options::{FileOption, Overrides};
use crate::webhook::Webhook;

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
    let (consumer, webhook) =
        Webhook::attach(handlers.consumer(&config)?, &plan).map_err(|problem| config.explain(&problem))?;
    if let Some(address) = plan.settings.admin.listen {
        crate::admin::serve(address, consumer.handle()).await?;
    }
    let result = consumer.run().await;
    tokio::join!(handlers.stop(), webhook.stop());
    result?;
    tracing::info!("stopped");
    Ok(())
}
