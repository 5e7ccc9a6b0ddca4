//go:build !linux

package snapshot

func birth(string) int64 { return 0 }
