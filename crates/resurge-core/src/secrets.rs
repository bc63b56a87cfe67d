//! Keeps configured secrets, and control characters, out of all text that resurge puts out.

use std::collections::BTreeMap;
use std::fmt;

use percent_encoding::percent_decode_str;
use serde::Deserialize;

use crate::settings::Settings;

const MASK: &str = "[secret]";

/// Shorter values, such as `1` or `eu`, are no secrets, and masking them would garble every message.
const SECRET_LENGTH_MIN: usize = 4;

/// A setting that may hold a secret. `Debug` doesn't show it.
#[derive(Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    /// The text itself.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl<T: Into<String>> From<T> for Secret {
    fn from(text: T) -> Self {
        Self(text.into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(MASK)
    }
}

/// Whether a setting, property or command-line option of this name usually holds a secret.
pub fn is_secret_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    [
        "password",
        "passphrase",
        "secret",
        "token",
        "jaas",
        "key.pem",
        "api-key",
        "api_key",
        "webhook",
        "oauthbearer.config",
    ]
    .iter()
    .any(|part| name.contains(part))
}

/// The secrets of one configuration, in the forms in which a handler may echo them.
#[derive(Clone, Debug, Default)]
pub struct Secrets(Vec<Secret>);

impl Secrets {
    /// Collects handler header values, URL queries, secret command options, the webhook and secret Kafka properties.
    pub fn of(settings: &Settings) -> Self {
        let mut found: Vec<&str> = Vec::new();
        for handler in settings.topic.values().map(|topic| &topic.handler).chain([&settings.handler]) {
            for value in handler.headers.iter().flat_map(BTreeMap::values).map(Secret::expose) {
                found.push(value);
                // The first word of `Bearer abc` is only its scheme.
                found.extend(value.split_whitespace().skip(1));
                found.extend(value.split(';').filter_map(|pair| Some(pair.split_once('=')?.1)));
            }
            if let Some((_, query)) = handler.url.as_ref().and_then(|url| url.expose().split_once('?')) {
                found.extend(query.split('&').map(|pair| pair.split_once('=').map_or(pair, |(_, value)| value)));
            }
            let command = handler.command.as_deref().unwrap_or_default();
            for (index, argument) in command.iter().enumerate() {
                let is_secret = |name: &str| is_secret_name(name) || name.to_ascii_lowercase().ends_with("key");
                let credentials = argument.expose().split_once("://").and_then(|(_, rest)| rest.rsplit_once('@'));
                found.extend(credentials.and_then(|(credentials, _)| Some(credentials.split_once(':')?.1)));
                match argument.expose().split_once('=') {
                    Some((name, value)) if is_secret(name) => found.push(value),
                    None if argument.expose().starts_with('-') && is_secret(argument.expose()) => {
                        found.extend(command.get(index + 1).map(Secret::expose));
                    }
                    _ => {}
                }
            }
        }
        found.extend(settings.alert.webhook.iter().map(Secret::expose));
        found.extend(settings.kafka.iter().filter(|(name, _)| is_secret_name(name)).map(|(_, value)| value.expose()));

        let mut forms: Vec<String> = found.into_iter().flat_map(echoed_forms).collect();
        forms.retain(|form| form.len() >= SECRET_LENGTH_MIN);
        // Longest first, so that no secret is left half masked by a shorter one inside it.
        forms.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
        forms.dedup();
        Self(forms.into_iter().map(Secret).collect())
    }

    /// Makes `text` fit for a log line or a header: about `limit` bytes at most, on one line, with no secret.
    pub fn clean(&self, text: &mut String, limit: usize) {
        let was_cut = text.len() > limit;
        text.truncate(text.floor_char_boundary(limit));
        for secret in self.0.iter().map(Secret::expose) {
            if text.contains(secret) {
                *text = text.replace(secret, MASK);
            }
        }
        if was_cut {
            let starts = self.0.iter().flat_map(|secret| (1..secret.0.len()).filter_map(|end| secret.0.get(..end)));
            let stump = starts.filter(|start| text.ends_with(start)).map(str::len).max();
            text.truncate(text.len() - stump.unwrap_or(0));
            text.push('…');
        }
        if text.contains(char::is_control) {
            *text = text.replace(char::is_control, " ");
        }
        text.shrink_to(limit);
    }
}

fn echoed_forms(secret: &str) -> [String; 4] {
    let quoted = serde_json::Value::from(secret).to_string();
    let in_json = &quoted[1..quoted.len() - 1];
    let decoded = percent_decode_str(secret).decode_utf8_lossy();
    [secret.to_owned(), decoded.into_owned(), in_json.to_owned(), in_json.replace('/', "\\/")]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cleaned(text: &str, limit: usize) -> String {
        let mut settings = Settings::default();
        settings.handler.url = Some("http://host/path?v=1&token=a%2Fquery-secret".into());
        settings.handler.headers = Some([("Authorization".into(), "Bearer head/er-secret".into())].into());
        settings.handler.command =
            Some(["run", "--access-key", "from-argv", "--password=inline", "db://u:in-url@h"].map(Secret::from).into());
        settings.kafka.insert("sasl.password".into(), "hunter22".into());
        let mut text = text.to_owned();
        Secrets::of(&settings).clean(&mut text, limit);
        text
    }

    #[test]
    fn secrets_are_masked_however_they_are_echoed() {
        let echoed =
            r"v=1 a%2Fquery-secret a/query-secret head/er-secret head\/er-secret hunter22 from-argv inline in-url";
        assert_eq!(cleaned(echoed, 1000), format!("v=1{}", " [secret]".repeat(8)));
    }

    #[test]
    fn a_cut_leaves_no_start_of_a_secret() {
        assert_eq!(cleaned("password hunter22", 15), "password …");
    }

    #[test]
    fn a_cut_frees_the_rest() {
        assert!(cleaned(&"x".repeat(1 << 20), 100).capacity() < 200);
    }

    #[test]
    fn control_characters_cannot_forge_a_log_line() {
        assert_eq!(cleaned("a\r\nb\x1b[2J\0", 100), "a  b [2J ");
    }
}
