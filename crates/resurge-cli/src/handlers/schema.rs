//! `handler.schema`: a JSON Schema that every value must pass. Tombstones have no value, and aren't checked.

use std::path::Path;

use resurge::{Failure, Verdict};
use serde_json::Value;

use super::Fault;

pub struct Schema(jsonschema::Validator);

impl Schema {
    pub(super) fn read(path: &Path) -> Result<Self, Fault> {
        let read = || -> anyhow::Result<Self> {
            let schema = serde_json::from_str(std::fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?;
            Ok(Self(jsonschema::validator_for(&schema).map_err(|error| anyhow::anyhow!("{error}"))?))
        };
        let help = "name a JSON Schema file that refers to no other file or URL";
        read().map_err(|error| Fault::new("schema", format!("can't use {}: {error}", path.display()), help))
    }

    pub fn check(&self, value: &[u8]) -> Result<(), Failure> {
        let invalid = |message: String| Failure::new("SchemaViolation", message).fallback(Verdict::Invalid);
        let value: Value =
            serde_json::from_slice(value).map_err(|error| invalid(format!("the value is not JSON: {error}")))?;
        // A path and a message can both quote the record.
        self.0
            .validate(&value)
            .map_err(|error| invalid(format!("at \"{}\": {}", error.instance_path(), error.masked())).private())
    }
}
