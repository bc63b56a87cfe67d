//! `resurge run`.

use resurge::Consumer;

use crate::handlers::Handlers;
use crate::options::{FileOption, Overrides};

pub async fn run(file: &FileOption, overrides: Overrides) -> anyhow::Result<()> {
    let config = overrides.load(file)?;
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
