//! The secret that every request for data must carry.

use axum::http::{HeaderMap, header};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use resurge::ConfigError;
use subtle::ConstantTimeEq;

const LENGTH_MIN: usize = 16;

pub struct Token(String);

impl Token {
    /// The one that is given, or 192 random bits.
    pub fn new(given: Option<String>) -> anyhow::Result<Self> {
        let Some(token) = given else {
            let mut bytes = [0; 24];
            getrandom::fill(&mut bytes).map_err(|error| anyhow::anyhow!("can't make a token: {error}; set --token"))?;
            return Ok(Self(URL_SAFE_NO_PAD.encode(bytes)));
        };
        // These need no escaping, in a URL or in a header.
        if token.len() < LENGTH_MIN || !token.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._~".contains(&it)) {
            let remedy =
                "use 16 or more letters, digits or -._~, such as from `openssl rand -hex 16`, or leave it unset";
            return Err(ConfigError::plain("--token or RESURGE_CONSOLE_TOKEN can't be used", remedy).into());
        }
        Ok(Self(token))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    pub fn is_in(&self, headers: &HeaderMap) -> bool {
        let sent = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
        sent.is_some_and(|sent| sent.ct_eq(self.0.as_bytes()).into())
    }
}
