// SPDX-License-Identifier: Apache-2.0

// Reads a log with the Go project's tlog and note packages, and none of relgate.
//
//	tlog_peer URL VKEY OLD-CHECKPOINT PROOF...
//
// Each proof must verify, and equal the one that tlog builds from the tiles. The
// old checkpoint must be a prefix of the log.
package main

import (
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"reflect"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

type server string

func (url server) get(path string) []byte {
	response := must(http.Get(string(url) + path))
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		log.Fatal(path, ": ", response.Status)
	}
	return must(io.ReadAll(response.Body))
}

func (server) Height() int                     { return 8 }
func (server) SaveTiles([]tlog.Tile, [][]byte) {}

// C2SP's paths are tlog's, without the height.
func (url server) ReadTiles(tiles []tlog.Tile) (data [][]byte, err error) {
	for _, tile := range tiles {
		data = append(data, url.get(strings.Replace(tile.Path(), "tile/8/", "tile/", 1)))
	}
	return data, nil
}

func open(checkpoint []byte, keys note.Verifiers) tlog.Tree {
	lines := strings.Split(must(note.Open(checkpoint, keys)).Text, "\n")
	return tlog.Tree{N: must(strconv.ParseInt(lines[1], 10, 64)), Hash: must(tlog.ParseHash(lines[2]))}
}

func main() {
	url := server(os.Args[1])
	keys := note.VerifierList(must(note.NewVerifier(os.Args[2])))
	tree, old := open(url.get("checkpoint"), keys), open(must(os.ReadFile(os.Args[3])), keys)
	hashes := tlog.TileHashReader(tree, url)
	check(tlog.CheckTree(must(tlog.ProveTree(tree.N, old.N, hashes)), tree.N, tree.Hash, old.N, old.Hash))

	for _, path := range os.Args[4:] {
		head, checkpoint, _ := strings.Cut(string(must(os.ReadFile(path))), "\n\n")
		lines := strings.Split(head, "\n")
		entry := must(base64.StdEncoding.DecodeString(strings.TrimPrefix(lines[1], "extra ")))
		index := must(strconv.ParseInt(strings.TrimPrefix(lines[2], "index "), 10, 64))
		var proof tlog.RecordProof
		for _, line := range lines[3:] {
			proof = append(proof, must(tlog.ParseHash(line)))
		}
		signed := open([]byte(checkpoint), keys)
		check(tlog.CheckRecord(proof, signed.N, signed.Hash, index, tlog.RecordHash(entry)))
		if !reflect.DeepEqual(proof, must(tlog.ProveRecord(signed.N, index, hashes))) {
			log.Fatal(path, ": the tiles give another proof")
		}
	}
	fmt.Println(len(os.Args[4:]), "proofs in a log of", tree.N)
}
