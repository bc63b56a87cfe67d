//! `resurge doctor`.

use std::io::Write;

use anyhow::ensure;
use resurge::operate::{Check, Grade, doctor};

use crate::options::{FileOption, Reporting};
use crate::{display, handlers, webhook};

pub fn run(file: &FileOption, arguments: Reporting) -> anyhow::Result<()> {
    let config = arguments.overrides.load(file)?;
    let plan = config.plan()?;
    plan.topics
        .iter()
        .try_for_each(|topic| handlers::check(&plan, topic))
        .map_err(|problem| config.explain(&problem))?;
    webhook::check(&plan).map_err(|problem| config.explain(&problem))?;
    let mut checks = doctor(&config)?;
    for topic in &plan.topics {
        let reached = crate::on_runtime(async { Ok(handlers::reach(topic).await) })?;
        checks.push(Check::of(format!("handler of {}", topic.name), reached));
    }
    checks.iter_mut().for_each(|check| plan.secrets.clean(&mut check.detail, 2048));
    let failed = checks.iter().filter(|check| check.grade == Grade::Failed).count();
    if arguments.json {
        display::json(&serde_json::json!({ "ok": failed == 0, "checks": checks }))?;
    } else {
        let mut out = display::stdout();
        for Check { grade, subject, detail } in &checks {
            writeln!(
                out,
                "{:<8} {}: {}",
                ["ok", "warning", "FAILED"][*grade as usize],
                display::text(subject),
                display::text(detail)
            )?;
        }
        out.flush()?;
    }
    ensure!(failed == 0, "{failed} of {} checks have failed", checks.len());
    Ok(())
}
