# Sourced by the scripts here. Enters the repository and puts uv on the path, in a folder that goes when they end.
cd "$(dirname "$0")/.."

tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT
python3 -m pip install --quiet --target "$tools" uv
export PATH=$tools/bin:$PATH
