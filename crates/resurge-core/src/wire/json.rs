//! The JSON forms of a record and of an answer.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::record::{Delivery, Header, Headers};
use crate::verdict::{Failure, Output, Verdict};

/// Appends `delivery` as one line of JSON.
pub fn write_record(id: u64, delivery: &Delivery, line: &mut Vec<u8>) {
    let Delivery { source, record, attempt, delivery_count } = delivery;
    write_number(line, "{\"id\":", id);
    write_bytes(line, ",\"topic", Some(source.topic.as_bytes()));
    write_number(line, ",\"partition\":", source.partition);
    write_number(line, ",\"offset\":", record.offset);
    write_number(line, ",\"timestamp\":", record.timestamp);
    write_number(line, ",\"attempt\":", *attempt);
    if *delivery_count > 0 {
        write_number(line, ",\"delivery_count\":", *delivery_count);
    }
    if source.redrives() > 0 {
        write_number(line, ",\"redrives\":", source.redrives());
    }
    write_bytes(line, ",\"idempotency_key", Some(source.idempotency_key(record).as_bytes()));
    write_bytes(line, ",\"key", record.payload.key());
    write_bytes(line, ",\"value", record.payload.value());
    write_headers(line, record.payload.headers());
    line.extend_from_slice(b"}\n");
}

pub(crate) fn write_number(line: &mut Vec<u8>, lead: &str, value: impl itoa::Integer) {
    line.extend_from_slice(lead.as_bytes());
    line.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}

pub(crate) fn write_headers<'a>(line: &mut Vec<u8>, headers: impl Iterator<Item = Header<'a>>) {
    line.extend_from_slice(b",\"headers\":[");
    for (index, header) in headers.enumerate() {
        write_bytes(line, if index == 0 { "{\"name" } else { ",{\"name" }, Some(header.name));
        write_bytes(line, ",\"value", header.value);
        line.push(b'}');
    }
    line.push(b']');
}

/// Escapes what JSON allows in a string and a terminal would act on: DEL, the C1 controls and changes of direction.
pub fn escape_controls(json: &mut Vec<u8>) {
    if json.iter().fold(0, |most, &byte| byte.max(most)) < 0x7f {
        return;
    }
    let text = String::from_utf8_lossy(&std::mem::take(json)).into_owned();
    for letter in text.chars() {
        match letter {
            '\u{7f}'.. if is_unprintable(letter) => json.extend(format!("\\u{:04x}", u32::from(letter)).bytes()),
            _ => json.extend(letter.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
}

/// Whether a terminal would act on this character, rather than show it.
pub fn is_unprintable(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A batch as a JSON array. Its records have the ids 1, 2 and so on.
pub fn write_batch<'a>(deliveries: impl Iterator<Item = &'a Delivery> + Clone) -> Vec<u8> {
    let mut body = Vec::with_capacity(deliveries.clone().map(|delivery| 256 + delivery.record.payload.size()).sum());
    body.push(b'[');
    for (delivery, id) in deliveries.zip(1..) {
        write_record(id, delivery, &mut body);
        body.pop();
        body.push(b',');
    }
    body.pop_if(|last| *last == b',');
    body.push(b']');
    body
}

/// Reads the answers to a batch of `count` records, and gives each record's result in the batch's order.
///
/// An answer goes to the record whose id it has. If none has an id and there is one for each, they go in order.
pub fn read_batch_answers(json: &[u8], count: usize) -> Result<Vec<Result<Vec<Output>, Failure>>, Failure> {
    let objects = serde_json::from_slice::<Vec<&RawValue>>(json);
    let objects = objects.map_err(|_| malformed("a batch's answer must be empty, or an array of answers"))?;
    let has_id = |object: &&RawValue| serde_json::from_str::<OnlyId>(object.get()).is_ok_and(|only| only.id.is_some());
    let answers = objects.iter().map(|object| Answer::parse(object.get().as_bytes(), None));
    if objects.len() == count && !objects.iter().any(has_id) {
        return Ok(answers.map(|answer| answer.result).collect());
    }
    let mut results: Vec<_> = (0..count).map(|_| None).collect();
    for Answer { id, result } in answers {
        let Some(id) = id else { continue };
        match usize::try_from(id).ok().and_then(|id| results.get_mut(id.checked_sub(1)?)) {
            Some(place @ None) => *place = Some(result),
            Some(twice) => *twice = Some(Err(malformed("its id is answered twice"))),
            // Ids that count from 0 would give each record its neighbour's verdict.
            None => return Err(malformed(format!("the batch has no id {id}; answer each record with its own id"))),
        }
    }
    Ok(results.into_iter().map(|result| result.unwrap_or_else(|| Err(Failure::missing_answer()))).collect())
}

/// Writes a field whose name is left open in `lead`, since bytes that aren't UTF-8 lengthen it.
pub(crate) fn write_bytes(line: &mut Vec<u8>, lead: &str, bytes: Option<&[u8]>) {
    line.extend_from_slice(lead.as_bytes());
    let written = match bytes.map(str::from_utf8).transpose() {
        Ok(text) => {
            line.extend_from_slice(b"\":");
            serde_json::to_writer(line, &text)
        }
        Err(_) => {
            line.extend_from_slice(b"_base64\":");
            serde_json::to_writer(line, &bytes.map(|bytes| STANDARD.encode(bytes)))
        }
    };
    written.expect("a string can be written to memory");
}

/// A handler's answer to one record.
#[derive(Debug, PartialEq, Eq)]
pub struct Answer {
    /// The id of the record that it answers.
    pub id: Option<u64>,
    /// The records to emit, or the failure.
    pub result: Result<Vec<Output>, Failure>,
}

#[derive(Deserialize)]
struct Written<'a> {
    id: Option<u64>,
    #[serde(borrow)]
    verdict: Option<Word<'a>>,
    error: Option<String>,
    message: Option<String>,
    after_ms: Option<f64>,
    emit: Option<Vec<WrittenOutput>>,
    /// Other unknown fields are ignored, but under one of these names records would be lost unseen.
    #[serde(alias = "emitted", alias = "output", alias = "outputs")]
    emits: Option<serde::de::IgnoredAny>,
}

/// Borrows where it can, which a `Cow` inside an `Option` doesn't.
#[derive(Deserialize)]
struct Word<'a>(#[serde(borrow)] std::borrow::Cow<'a, str>);

/// A misspelt field would turn a value into a tombstone, so unknown ones are refused.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenOutput {
    topic: String,
    key: Option<String>,
    key_base64: Option<String>,
    value: Option<String>,
    value_base64: Option<String>,
    headers: Option<Vec<WrittenHeader>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct WrittenHeader {
    name: Option<String>,
    name_base64: Option<String>,
    value: Option<String>,
    value_base64: Option<String>,
}

#[derive(Deserialize)]
struct OnlyId {
    id: Option<u64>,
}

/// Notes an object's `id`, and reads no further.
struct IdFinder<'a>(&'a mut Option<u64>);

impl<'de> serde::de::Visitor<'de> for IdFinder<'_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: serde::de::MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while fields.next_key::<String>()?.is_some_and(|name| name != "id") {
            fields.next_value::<serde::de::IgnoredAny>()?;
        }
        fields.next_value().map(|id| *self.0 = id)
    }
}

impl Answer {
    /// The failure of an answer that is over the limit. It has an id if that is in the `start` that was read.
    pub fn too_large(start: &[u8]) -> Self {
        let mut id = None;
        serde::Deserializer::deserialize_map(&mut serde_json::Deserializer::from_slice(start), IdFinder(&mut id)).ok();
        Self { id, result: Err(super::too_large()) }
    }

    /// Reads an answer object. One that is malformed is a failure of the record it names, if it names any.
    ///
    /// An object with neither `verdict` nor `error` gets the verdict `implied`. Without that it is no answer at all,
    /// and has no id: it may be a debug print of the record.
    pub fn parse(json: &[u8], implied: Option<Verdict>) -> Self {
        let written = match serde_json::from_slice::<Written<'_>>(json) {
            Ok(written) if json.trim_ascii_start().starts_with(b"{") => written,
            Ok(_) => return Self { id: None, result: Err(malformed("it is not an object")) },
            Err(error) => {
                let id = serde_json::from_slice::<OnlyId>(json).ok().and_then(|only| only.id);
                let id = id.filter(|_| json.trim_ascii_start().starts_with(b"{"));
                // What comes before this in such a message quotes the value.
                let cause = error.to_string();
                let cause = cause.rsplit_once(", expected").filter(|_| cause.starts_with("invalid")).map_or(
                    cause.clone(),
                    |(_, expected)| {
                        format!("a field has the wrong type (ids are numbers, and keys and values strings): expected{expected}")
                    },
                );
                return Self { id, result: Err(malformed(cause)) };
            }
        };
        let stated = written.verdict.as_ref().map(|word| word.0.parse::<Verdict>()).transpose();
        let verdict = match (stated, &written.error) {
            (Err(expected), _) => {
                let failure = Failure::new("UnknownVerdict", expected).verdict(Verdict::Retry);
                return Self { id: written.id, result: Err(failure) };
            }
            (Ok(None), None) if implied.is_none() => {
                return Self { id: None, result: Err(malformed("it has neither `verdict` nor `error`")) };
            }
            (Ok(None), None) => implied,
            (Ok(stated), _) => stated,
        };
        let result = if written.emits.is_some() {
            Err(malformed("records to emit go in `emit`"))
        } else if verdict == Some(Verdict::Ok) {
            written.emit.into_iter().flatten().map(WrittenOutput::read).collect()
        } else {
            let error = written.error.unwrap_or_else(|| "Unnamed".to_owned());
            let mut failure = Failure::new(error, written.message.unwrap_or_default()).private();
            failure.verdict = verdict;
            failure.after = written.after_ms.map(|millis| Duration::from_millis(millis.ceil() as u64));
            Err(failure)
        };
        Self { id: written.id, result }
    }
}

fn malformed(cause: impl std::fmt::Display) -> Failure {
    Failure::new("MalformedAnswer", format!("the handler's answer can't be used: {cause}")).verdict(Verdict::Retry)
}

impl WrittenOutput {
    fn read(self) -> Result<Output, Failure> {
        let mut output = Output::to(self.topic);
        output.key = read_bytes("key", self.key, self.key_base64).map_err(malformed)?;
        output.value = read_bytes("value", self.value, self.value_base64).map_err(malformed)?;
        output.headers = read_headers(self.headers.into_iter().flatten()).map_err(malformed)?;
        Ok(output)
    }
}

pub(crate) fn read_headers(written: impl IntoIterator<Item = WrittenHeader>) -> Result<Headers, String> {
    let mut headers = Headers::default();
    for header in written {
        let name = read_bytes("name", header.name, header.name_base64)?.ok_or("a header has no `name`")?;
        headers.push(&name, read_bytes("value", header.value, header.value_base64)?.as_deref());
    }
    Ok(headers)
}

pub(crate) fn read_bytes(field: &str, text: Option<String>, base64: Option<String>) -> Result<Option<Vec<u8>>, String> {
    match (text, base64) {
        (text, None) => Ok(text.map(String::into_bytes)),
        (None, Some(base64)) => {
            STANDARD.decode(base64).map(Some).map_err(|_| format!("`{field}_base64` is not base64"))
        }
        (Some(_), Some(_)) => Err(format!("it has both `{field}` and `{field}_base64`")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logged(json: &str) -> String {
        let answer = Answer::parse(json.as_bytes(), None);
        assert_eq!(answer.id, Some(7));
        answer.result.unwrap_err().to_string()
    }

    #[test]
    fn a_mistake_in_an_answer_is_named_in_the_log_without_its_values() {
        assert!(logged(r#"{"id":7,"verdict":"ok","emits":[]}"#).ends_with("go in `emit`"));
        assert!(
            logged(r#"{"id":7,"verdict":"ok","emit":[{"topic":"t","value":{}}]}"#).contains("expected a string at")
        );
        assert!(
            logged(r#"{"id":7,"verdict":"ok","emit":[{"topic":"t","vaule":""}]}"#).contains("unknown field `vaule`")
        );
        assert!(!logged(r#"{"id":7,"verdict":"ok","emit":"4111-1111"}"#).contains("4111"));
    }
}
