//! The playground as one page that needs nothing else, with a film in it or a server behind it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use resurge_sim::scenario::Film;
use serde_json::{Map, json};

macro_rules! asset {
    ($path:expr) => {
        include_str!(concat!("../../../web/", $path))
    };
}

const MODULES: [(&str, &str); 9] = [
    ("dom.js", asset!("common/dom.js")),
    ("chart.js", asset!("common/chart.js")),
    ("film.js", asset!("playground/film.js")),
    ("lanes.js", asset!("playground/lanes.js")),
    ("stage.js", asset!("playground/stage.js")),
    ("side.js", asset!("playground/side.js")),
    ("player.js", asset!("playground/player.js")),
    ("tools.js", asset!("playground/tools.js")),
    ("main.js", asset!("playground/main.js")),
];

pub fn assemble(film: Option<&Film>) -> serde_json::Result<String> {
    let inline = |(name, source): (&str, &str)| {
        // A module in a `data:` URL has no place for others to be relative to.
        let source = source.replace("from \"../common/", "from \"").replace("from \"./", "from \"");
        (name.to_owned(), json!(format!("data:text/javascript;base64,{}", STANDARD.encode(source))))
    };
    // Only `<` can end a script element, and JSON has it only in strings.
    let film = serde_json::to_string(&film)?.replace('<', "\\u003c");
    Ok(format!(
        asset!("playground/page.html"),
        style = concat!(asset!("common/base.css"), asset!("playground/playground.css")),
        modules = json!({ "imports": Map::from_iter(MODULES.map(inline)) }),
        film = film,
    ))
}
